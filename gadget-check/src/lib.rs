//! Finds WRPKRU and XRSTOR sequences, independently of the rewriter.
