//! Bounds on what a config may cost, each far above real use.

pub const MAX_BYTES: usize = 16 << 20;
pub const MAX_DEPTH: usize = 64;
/// Values of any kind, and the lists and objects among them, which take the most memory.
pub const MAX_VALUES: usize = 1_000_000;
pub const MAX_COLLECTIONS: usize = 250_000;
pub const MAX_HEAD_DIM: usize = 16_384;
pub const MAX_LAYERS: usize = 10_000;
/// Kinds of layer, each of which is built on its own.
pub const MAX_CLASSES: usize = 256;
/// Keys in one `rope_parameters`, all of which each kind of layer looks through.
pub const MAX_PARAMETERS: usize = 1000;
/// Keys that are given twice with different values.
pub const MAX_CONFLICTS: usize = 1000;
/// Rope and size keys inside objects that the model does not read, each of which gets a note.
pub const MAX_UNREAD: usize = 10_000;
/// Rope and size keys in all.
pub const MAX_ROPE_KEYS: usize = 20_000;
