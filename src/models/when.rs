//! Conditions on a config, by which a row tells apart the models that share a name.

/// Keys are dotted paths, and a null counts as absent.
#[derive(Clone, Copy, Debug)]
pub enum When {
    Always,
    Has(&'static str),
    Lacks(&'static str),
    /// The key is true. Any value but true or false is an error.
    On(&'static str),
    /// The key is false.
    Off(&'static str),
    /// The key holds this string or number.
    Is(&'static str, &'static str),
    /// The key holds something else.
    IsNot(&'static str, &'static str),
    /// Both keys are stated, with different values.
    Differ(&'static str, &'static str),
    /// The key is a list with this string in it.
    Holds(&'static str, &'static str),
    /// The first key holds more than the second, given a default for each.
    Exceeds([(&'static str, usize); 2]),
    /// One of the `architectures`, here or in an enclosing config, contains this in any case.
    Architecture(&'static str),
    /// An enclosing config has this `model_type`.
    Inside(&'static str),
    Not(&'static When),
    All(&'static [When]),
    Any(&'static [When]),
}
