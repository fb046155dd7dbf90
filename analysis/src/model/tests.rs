//! Reading models, right and wrong.

use super::*;

const GOOD: &str = r#"# A comment, with an é.
schema = 1
name = "vault"
libraries = [
    "libvault.so.1",
]
other_versions = [["libvault.so.2"]]
protocol = ["libvault.so.1"]
shortest_secret = 16

[driver]
program = "built-in:openssl"
prepare = "prepare"
workloads = ["all"]

[allocator]
wrappers = ["plain", "locked"]
pooled = { locked = "plain" }

[[public]]
functions = ["size"]

[[public]]
functions = ["seal{,_more}"]
bytes = "arg1"
length = "64"
except_from = "libvault.so.1"

[[connection]]
functions = ["agree"]
bytes = "arg2"
length = "32"

[[secret]]
functions = ["unlock"]
bytes = "arg0"
length = "strlen(arg0)"

[[lends]]
functions = ["id"]
length = 8

[[leftovers]]
functions = ["set_key"]
offset = 16
length = 100
"#;

/// What is replaced, by what, and the line and a word of the error.
const MISTAKES: &[(&str, &str, usize, &str)] = &[
    ("schema = 1", "schema = 2", 2, "upgrade"),
    ("\"vault\"", "\"\"", 3, "`name`"),
    ("\"vault\"", "vault", 3, "quoted"),
    ("    \"lib", "    \"/lib/lib", 5, "no SONAME"),
    (".1\",\n", ".1\",\n\"libvault.so.1\"", 6, "twice"),
    ("[\"libvault.so.2\"]", "[]", 7, "one SONAME for each"),
    ("protocol = [\"lib", "protocol = [\"", 8, "`protocol`"),
    ("secret = 16", "secret = 33", 9, "between 1 and 32"),
    ("shortest_secret", "shortest", 9, "unknown field"),
    ("built-in:openssl", "missing", 12, "missing"),
    ("prepare = \"prepare\"", "", 11, "missing field `prepare`"),
    ("[\"all\"]", "[]", 14, "`workloads` is empty"),
    ("= \"plain\"", "= \"other\"", 18, "`wrappers`"),
    ("[\"size\"]", "[]", 21, "`functions` is empty"),
    ("length = \"64\"", "", 23, "or neither"),
    ("_more}", "_more", 24, "names no function"),
    ("\"arg1\"", "\"arg12\"", 25, "not a value"),
    ("\"64\"", "64", 26, "expected a string"),
    ("from = \"lib", "from = \"", 27, "`except_from`"),
    ("length = \"32\"", "", 29, "needs `bytes` and `length`"),
    ("\"arg0\"", "\"16\"", 36, "an address"),
    ("strlen(arg0)", "result", 37, "written = true"),
    ("length = 8", "length = 0", 41, "between 1 and"),
    ("offset = 16", "offset = 200", 45, "at most"),
];

fn as_on_windows(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

fn parse(text: &str) -> anyhow::Result<Model> {
    Model::parse(text, Path::new(""))
}

#[test]
fn each_mistake_gets_its_line_and_cause() {
    for &(right, wrong, line, cause) in MISTAKES {
        let text = GOOD.replacen(right, wrong, 1);
        for text in [as_on_windows(&text), text] {
            let error = parse(&text).map(drop).unwrap_err().to_string();
            let has_line = error.starts_with(&format!("line {line}: "));
            assert!(has_line && error.contains(cause), "{wrong}: {error}");
        }
    }
}

#[test]
fn windows_text_reads_the_same() {
    let [plain, windows] = [GOOD, &as_on_windows(GOOD)].map(|text| parse(text).unwrap());
    assert!(format!("{plain:?}") == format!("{windows:?}"));
}

#[test]
fn another_version_renames_every_mention() {
    let model = parse(GOOD).unwrap().versions().nth(1).unwrap();
    let excepted = model.public[1].except_from.as_ref().unwrap();
    for name in [&model.libraries[0], &model.protocol[0], excepted] {
        assert_eq!(name, "libvault.so.2");
    }
}

#[test]
fn built_in_models_parse() {
    assert!(Model::built_in().iter().any(|m| m.name == "openssl"));
}

#[test]
fn values_parse() {
    let value = |text: &str| Value::try_from(text.to_owned());
    let loaded = value("u32[arg2]").unwrap();
    assert_eq!(
        (loaded.source, loaded.form, loaded.number),
        (Source::Argument, Form::Load32, 2)
    );
    assert_eq!(value("16").unwrap().number, 16);
    assert_eq!(value("u32(result)").unwrap().source, Source::Result);
    assert_eq!(value("u64[arg1] - 16").unwrap().plus, -16);
    for wrong in ["", "-1", "arg1 + arg2", "arg", "arg12", "u32[arg1", "*arg1"] {
        assert!(value(wrong).is_err(), "{wrong}");
    }
}
