//! `--exclude`.

use glob::{Pattern, PatternError};

use crate::entry::Origin;

pub struct Exclusions(Vec<Pattern>);

impl Exclusions {
    /// On failure, gives the glob that is at fault.
    pub fn new(globs: &[String]) -> Result<Self, (&str, PatternError)> {
        let patterns = globs.iter().map(|glob| {
            let plain = glob.trim_start_matches("./").trim_end_matches('/');
            Pattern::new(plain).map_err(|error| (glob.as_str(), error))
        });
        patterns.collect::<Result<_, _>>().map(Self)
    }

    /// An archive need not list its folders, so a member's are tried along with it.
    pub(crate) fn cover(&self, origin: &Origin) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let rooted = format!("/{}", origin.relative);
        let ends = rooted.match_indices('/').map(|(index, _)| index);
        let ancestors = (ends.chain([rooted.len()]))
            .filter(|&end| end > 1)
            .map(|end| &rooted[..end]);
        let forms = ancestors.flat_map(|path| {
            let name = path.rsplit('/').next().unwrap_or_default();
            [path, &path[1..], name]
        });
        (forms.chain([origin.path.trim_start_matches("./")]))
            .any(|form| self.0.iter().any(|pattern| pattern.matches(form)))
    }
}
