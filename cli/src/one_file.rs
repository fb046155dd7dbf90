//! What the commands share that rewrite one file and add no runtime.

use std::path::PathBuf;

use anyhow::Result;
use harden_analysis::shown;
use harden_elf::{Editor, Image, origin};

use crate::progress::Progress;
use crate::replace::Replacement;

#[derive(clap::Args)]
pub struct Args {
    /// A program or library; it is never changed
    pub input: PathBuf,
    /// Where to write the result
    #[arg(long, short)]
    pub output: PathBuf,
}

/// In another folder, `$ORIGIN` would no longer lead to the file's libraries.
pub fn loses_libraries(input: &Image, replacement: &Replacement) -> bool {
    let needed = input.needed().iter().map(String::as_str);
    let mut paths = needed.chain(input.rpath()).chain(input.runpath());
    !replacement.is_in(&origin(input)) && paths.any(|path| path.contains("ORIGIN"))
}

/// Makes a rewritten `input` look for its libraries where that does.
pub fn keep_libraries_in_reach(rewritten: Vec<u8>, input: &Image) -> Result<Vec<u8>> {
    let image = Image::parse(input.path(), rewritten)?;
    let mut editor = Editor::new(&image)?;
    editor.keep_origin_paths(&origin(input))?;
    Ok(editor.finish()?)
}

/// Ends the progress display.
pub fn write(
    args: &Args,
    replacement: Replacement,
    bytes: &[u8],
    progress: &Progress,
) -> Result<()> {
    let lost_set_id = replacement.write(bytes)?;
    progress.finish();
    if lost_set_id {
        progress.warn(&format!(
            "{}: is not setuid or setgid, because it has another owner or group than the input; \
             use chown and then chmod",
            shown(&args.output)
        ));
    }
    Ok(())
}
