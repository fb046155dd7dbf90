//! The general registers by their numbers, and what the ABI does with them.

pub const RAX: usize = 0;
pub const RCX: usize = 1;
const RDX: usize = 2;
pub const RSP: usize = 4;
pub const RBP: usize = 5;
pub const RSI: usize = 6;
pub const RDI: usize = 7;
pub const ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, RCX, 8, 9];
pub const SYSTEM_CALL_ARGUMENTS: [usize; 6] = [RDI, RSI, RDX, 10, 8, 9];
pub const CALLER_SAVED: [usize; 9] = [RAX, RCX, RDX, RSI, RDI, 8, 9, 10, 11];
