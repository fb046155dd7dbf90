//! Whether an output of the main command is still whole, and its libraries still current.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use harden_analysis::linked::is_static;
use harden_analysis::{digest, shown};
use harden_elf::Image;
use harden_gadget_check::verify::{self, Check, Subject, Verdict, fingerprint};
use harden_limits::{self as limits, ReadError};
use harden_rewriter::domain::{Output, libraries_folder};
use harden_runtime::{NOTE_PREFIX, SONAME};
use serde::{Deserialize, Serialize};

use crate::report::{MANIFEST, Report};

/// A file of the output, as the manifest lists it.
#[derive(Serialize, Deserialize)]
pub struct Written {
    /// Its name in the folder of libraries, or `None` for the main output.
    name: Option<String>,
    fingerprint: String,
}

/// The part of the manifest that is checked.
#[derive(Deserialize)]
struct Manifest {
    sysroot: Option<PathBuf>,
    input: Source,
    libraries: Vec<Library>,
    program: Program,
    sandbox: Option<Section>,
    keyed_heap: Option<Section>,
    files: Vec<Written>,
}

#[derive(Deserialize)]
struct Section {
    libraries: Vec<Library>,
}

#[derive(Deserialize)]
struct Program {
    /// The input comes first.
    files: Vec<Library>,
}

#[derive(Deserialize)]
struct Library {
    #[serde(alias = "name")]
    soname: String,
    source: Source,
}

#[derive(Clone, Deserialize, PartialEq)]
pub struct Source {
    pub path: PathBuf,
    pub sha256: String,
}

impl Written {
    pub fn of(output: &Output) -> Self {
        Self {
            name: output.name.clone(),
            // An output that cannot be parsed fails verification, and is never written.
            fingerprint: fingerprint(&output.bytes).unwrap_or_default(),
        }
    }
}

/// Whether the file lies in a folder of libraries. Only the runtime names no folder.
fn is_bundled(file: &Image) -> bool {
    match libraries_folder(file).unwrap_or_default() {
        "" => true,
        named => {
            named.starts_with('/')
                && file.interpreter().is_none()
                && harden_elf::origin(file).join(MANIFEST).exists()
        }
    }
}

/// `OUTPUT.libs`, if nothing is at the output's `--libs-path` yet.
fn uninstalled_folder(output: &Image) -> Option<PathBuf> {
    let named = Path::new(libraries_folder(output)?);
    let mut beside = output.path().canonicalize().ok()?.into_os_string();
    beside.push(".libs");
    let is_awaited = named.is_absolute() && !named.try_exists().unwrap_or(true);
    Some(PathBuf::from(beside)).filter(|beside| is_awaited && beside.exists())
}

/// The folder with the manifest of a main output, or of one of its libraries.
pub fn folder_of(file: &Image) -> PathBuf {
    let origin = harden_elf::origin(file);
    if is_bundled(file) {
        return origin;
    }
    uninstalled_folder(file)
        .unwrap_or_else(|| origin.join(libraries_folder(file).unwrap_or_default()))
}

/// What an operator should know of an output, although its files are sound.
pub fn warnings(output: &Image) -> impl Iterator<Item = String> {
    let uninstalled = uninstalled_folder(output).map(|folder| {
        let named = Path::new(libraries_folder(output).unwrap_or_default());
        format!(
            "{}: is not yet at {}; install it there",
            shown(&folder),
            shown(named)
        )
    });
    let manifest = Manifest::open(&folder_of(output), is_static(output)).ok();
    let updated = manifest.and_then(|manifest| {
        let now = Image::open(&manifest.input.path).ok()?;
        // The output may have been installed in its input's place.
        let is_stock = now.version_note(NOTE_PREFIX).is_none();
        (is_stock && digest(now.bytes()) != manifest.input.sha256).then(|| {
            format!(
                "{}: has been updated since it was hardened; harden it again",
                shown(now.path())
            )
        })
    });
    uninstalled.into_iter().chain(updated)
}

/// `named` is the main output, or else one of its libraries, and then only those are checked.
pub fn verify(named: &Image) -> Result<Vec<(PathBuf, Verdict)>> {
    let folder = folder_of(named);
    if !folder.join(MANIFEST).try_exists().unwrap_or(true) {
        return Ok(vec![(folder.join(MANIFEST), missing())]);
    }
    let manifest = Manifest::open(&folder, is_static(named))?;
    let runtime = read(&folder.join(SONAME))?;
    let mut verdicts = Vec::new();
    for file in &manifest.files {
        let path = match &file.name {
            Some(name) => folder.join(name),
            None if is_bundled(named) => continue,
            None => named.path().to_owned(),
        };
        let verdict = match read(&path)? {
            Some(bytes) => manifest.check(file, &path, &bytes, runtime.as_deref())?,
            None => missing(),
        };
        verdicts.push((path, verdict));
    }
    Ok(verdicts)
}

/// A main output's source, each bundled file's source and path, and the runtime's path if it has one.
pub type Contents = (Source, Vec<(Source, PathBuf)>, Option<PathBuf>);

pub fn contents(output: &Image) -> Result<Contents> {
    let folder = folder_of(output);
    let manifest = Manifest::open(&folder, is_static(output))?;
    let bundled = manifest
        .bundled()
        .map(|l| (l.source.clone(), folder.join(&l.soname)));
    let bundled = bundled.collect();
    let runtime = (!is_static(output)).then(|| folder.join(SONAME));
    Ok((manifest.input, bundled, runtime))
}

fn missing() -> Verdict {
    let mut verdict = Verdict::default();
    let text = "is missing; keep the whole folder of libraries beside the hardened file, or at its --libs-path";
    verdict.fail(Check::Bundle, text);
    verdict
}

/// `None` if no regular file is there.
fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match limits::read(path, limits::ELF_FILE) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(ReadError::NotAFile(_)) => Ok(None),
        Err(ReadError::Io(error)) => match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotADirectory => Ok(None),
            _ => bail!(
                "{}: cannot be read ({error}); check its permissions",
                shown(path)
            ),
        },
        Err(error) => bail!("{}: {error}", shown(path)),
    }
}

/// The manifest in a folder of libraries, unless that is a pipe, a device or too large to be one.
pub fn report(folder: &Path) -> Result<Report> {
    let path = folder.join(MANIFEST);
    let size = limits::open(&path).and_then(|file| Ok(file.metadata()?.len()));
    match size.and_then(|size| Ok(limits::MANIFEST.check(size)?)) {
        Ok(()) | Err(ReadError::Io(_)) => Report::open(folder),
        Err(error) => bail!("{}: {error}", shown(&path)),
    }
}

impl Manifest {
    fn open(folder: &Path, holds_runtime: bool) -> Result<Self> {
        let mut manifest: Self = serde_json::from_value(serde_json::to_value(report(folder)?)?)?;
        let lists = |name: Option<&str>| manifest.files.iter().any(|f| f.name.as_deref() == name);
        ensure!(
            lists(None) && (holds_runtime || lists(Some(SONAME))),
            "{}: does not list the output's files; harden the original again",
            shown(&folder.join(MANIFEST))
        );
        manifest.leave_sysroot();
        Ok(manifest)
    }

    /// Where the sysroot is not, its packages are taken to be installed.
    fn leave_sysroot(&mut self) {
        let Some(sysroot) = self.sysroot.take().filter(|folder| !folder.exists()) else {
            return;
        };
        let sandboxed = self.sandbox.iter_mut().flat_map(|own| &mut own.libraries);
        let files = (self.libraries.iter_mut().chain(&mut self.program.files)).chain(sandboxed);
        for source in files.map(|file| &mut file.source).chain([&mut self.input]) {
            if let Ok(installed) = source.path.strip_prefix(&sysroot) {
                source.path = Path::new("/").join(installed);
            }
        }
    }

    fn bundled(&self) -> impl Iterator<Item = &Library> {
        let others = self
            .sandbox
            .iter()
            .chain(&self.keyed_heap)
            .flat_map(|section| &section.libraries);
        let own = self.program.files.iter().skip(1);
        self.libraries.iter().chain(own).chain(others)
    }

    fn check(
        &self,
        file: &Written,
        path: &Path,
        bytes: &[u8],
        runtime: Option<&[u8]>,
    ) -> Result<Verdict> {
        let is_unchanged = fingerprint(bytes).is_ok_and(|own| own == file.fingerprint);
        let library = self.bundled().find(|library| match &file.name {
            Some(name) => library.soname == *name,
            None => library.source == self.input,
        });
        let (stock, staleness) = match (library, &file.name) {
            (Some(library), _) => library.source.current()?,
            // The stock program is only a help in checking, and need not be kept.
            (None, None) => (self.input.current().unwrap_or_default().0, None),
            (None, Some(_)) => (None, None),
        };
        let subject = Subject {
            bytes,
            stock: stock.as_deref(),
            runtime,
        };
        let mut verdict = match verify::verify(subject) {
            Err(_) if !is_unchanged => Verdict::default(),
            result => result.with_context(|| shown(path))?,
        };
        if !is_unchanged {
            let text = "is not the file that harden wrote; harden the original again";
            verdict.fail(Check::Bundle, text);
        }
        if let Some(text) = staleness {
            verdict.fail(Check::Source, text);
        }
        Ok(verdict)
    }
}

impl Source {
    /// The file if it is still the same, or else what became of it.
    fn current(&self) -> Result<(Option<Vec<u8>>, Option<String>)> {
        let fate = match read(&self.path)? {
            Some(bytes) if digest(&bytes) == self.sha256 => return Ok((Some(bytes), None)),
            Some(_) => "has been updated",
            None => "is gone, so it may have been updated",
        };
        let path = self.path.display();
        let text = format!("its source {path} {fate}; harden the original again");
        Ok((None, Some(text)))
    }
}
