//! A table that the text and the page both show.

pub struct Table {
    pub title: &'static str,
    pub heads: [&'static str; 3],
    pub rows: Vec<[String; 3]>,
}

impl Table {
    pub fn new(
        title: &'static str,
        heads: [&'static str; 3],
        rows: impl Iterator<Item = [String; 3]>,
    ) -> Self {
        let rows = rows.collect();
        Self { title, heads, rows }
    }
}
