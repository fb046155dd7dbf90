//! A folder that holds the tracer, the driver and copies of the libraries, and runs them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use harden_elf::{Image, printable};

use super::{config, system};
use crate::{Target, shown};

pub static TRACER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/tracer.so"));
pub static DYNAMORIO: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libdynamorio.so"));

// The options cannot quote every path, so they name the folder through the process. Without
// `-code_api` DynamoRIO ignores the client; its own traces would run blocks a second time.
const OPTIONS: &str = "-code_api -disable_traces -client_lib '/proc/self/cwd/tracer.so;0;config'";

pub struct Workspace<'a> {
    target: &'a Target,
    folder: PathBuf,
}

impl<'a> Workspace<'a> {
    pub fn create(target: &'a Target, folder: &Path) -> Result<Self> {
        let workspace = Self {
            target,
            folder: folder.canonicalize()?,
        };
        workspace.fill().with_context(|| {
            let at = shown(folder);
            format!("{at}: cannot set up the tracer; set XDG_CACHE_HOME to a folder with room")
        })?;
        Ok(workspace)
    }

    pub fn traces(&self) -> PathBuf {
        self.folder.join("traces")
    }

    fn write_program(&self, name: &str, bytes: &[u8]) -> Result<PathBuf> {
        let path = self.folder.join(name);
        fs::write(&path, bytes)?;
        fs::set_permissions(&path, fs::Permissions::from_mode(0o700))?;
        Ok(path)
    }

    fn fill(&self) -> Result<()> {
        let libraries = self.folder.join("lib");
        fs::create_dir(&libraries)?;
        fs::create_dir(self.traces())?;
        self.write_program("libdynamorio.so", DYNAMORIO)?;
        self.write_program("tracer.so", TRACER)?;
        let driver = self.write_program("driver", &self.target.models[0].driver.bytes)?;

        // Copies, so that what is traced is what was hashed.
        let mut members = Vec::new();
        for member in &self.target.members {
            let name = format!("lib/{}", member.soname);
            members.push(self.write_program(&name, member.image.bytes())?);
        }
        let (bytes, system) = system::provide(self.target, &Image::open(&driver)?, &libraries)?;
        self.write_program("driver", &bytes)?;
        let paths = config::Paths {
            traces: self.traces(),
            secrets: self.folder.join("secret/"),
            connection_secrets: self.folder.join("connection/"),
            members,
            system: system.path().canonicalize()?,
        };
        let config = config::write(self.target, &system, &paths);
        Ok(fs::write(self.folder.join("config"), config)?)
    }

    /// Runs the driver's untraced first step.
    pub fn prepare(&self) -> Result<()> {
        self.run("driver", &self.target.models[0].driver.prepare, |_| true)
    }

    pub fn trace(&self, workload: &str) -> Result<()> {
        // DynamoRIO carries on without a client that it cannot load.
        self.run("libdynamorio.so", workload, |process| {
            let prefix = format!("{process}-");
            let mut files = fs::read_dir(self.traces()).into_iter().flatten().flatten();
            files.any(|file| file.file_name().to_string_lossy().starts_with(&prefix))
        })
    }

    fn run(&self, program: &str, step: &str, left_results: impl Fn(u32) -> bool) -> Result<()> {
        let driver = self.folder.join("driver");
        let mut command = Command::new(self.folder.join(program));
        command
            .arg0(&driver)
            .arg(step)
            .current_dir(&self.folder)
            .env_clear()
            .envs(&self.target.models[0].driver.environment)
            .env("LD_LIBRARY_PATH", "lib")
            .env("DYNAMORIO_EXE_PATH", &driver)
            .env("DYNAMORIO_OPTIONS", OPTIONS)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        // SAFETY: `prctl` is a bare system call, which is safe between fork and exec.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            });
        }
        let child = command.spawn().map_err(|error| {
            anyhow!(
                "{}: cannot run the tracer there: {error}; set XDG_CACHE_HOME to a folder that \
                 may hold programs",
                shown(&self.folder)
            )
        })?;
        let process = child.id();
        let output = child.wait_with_output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        let said: Vec<String> = said.lines().take(10).map(printable).collect();
        ensure!(
            output.status.success() && left_results(process),
            "{}: cannot be traced: step {step:?} of the {} driver failed ({}); check that the \
             library runs on this machine\n{}",
            shown(self.target.members[0].image.path()),
            printable(&self.target.models[0].name),
            output.status,
            said.join("\n")
        );
        Ok(())
    }
}
