//! Lists the C library's functions that are found in each statically linked file.

use harden_analysis::linked::Functions;

fn main() -> anyhow::Result<()> {
    for path in std::env::args_os().skip(1) {
        let image = harden_elf::Image::open(path.as_ref())?;
        let cfg = harden_cfg::Cfg::recover(&image)?;
        println!("{}:", path.display());
        for (name, entry) in Functions::find(&image, &cfg).named() {
            println!("{entry} {name}");
        }
    }
    Ok(())
}
