//! The machine's own C library, loader and OpenSSL, rewritten into a temporary folder.

use std::process::Command;

use harden_rewriter::gadgets::Remedy;

use crate::support::{Workshop, succeed};

#[test]
fn openssl_runs_on_a_rewritten_loader_and_libraries() {
    let workshop = Workshop::new();
    let mut remedies = Vec::new();
    for name in ["ld-linux-x86-64.so.2", "libc.so.6", "libcrypto.so.3"] {
        let path = succeed(Command::new("gcc").arg(format!("-print-file-name={name}")));
        remedies.extend(
            workshop
                .rewrite(path.trim().as_ref(), name)
                .1
                .iter()
                .map(|fix| fix.remedy),
        );
    }
    assert!(remedies.contains(&Remedy::Guarded) && remedies.contains(&Remedy::Neutralised));
    let rewritten = |program: &std::path::Path| {
        let mut loader = Command::new(workshop.path("ld-linux-x86-64.so.2"));
        loader
            .arg("--library-path")
            .arg(workshop.path(""))
            .arg(program);
        loader
    };

    // Lazy binding restores the registers with the loader's XRSTOR.
    let lazy = workshop.build("lazy", "stray.c -Wl,-z,lazy");
    assert_eq!(succeed(&mut rewritten(&lazy)), "1de021e\n");

    let key = workshop.path("key.pem");
    let openssl = succeed(Command::new("sh").args(["-c", "command -v openssl"]));
    succeed(
        Command::new("openssl")
            .args(["genpkey", "-algorithm", "ed25519", "-out"])
            .arg(&key),
    );
    let [before, after] = [Command::new("openssl"), rewritten(openssl.trim().as_ref())]
        .map(|mut command| succeed(command.args(["pkey", "-pubout", "-in"]).arg(&key)));
    assert_eq!(before, after);
}
