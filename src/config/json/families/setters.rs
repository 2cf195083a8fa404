//! The macro behind the builders of the tables.

/// Defines `const` methods that each set some columns, so that a row reads as one line.
macro_rules! setters {
    ($($name:ident($($arg:ident: $ty:ty),*) { $($($column:ident).+: $value:expr),* })*) => {
        $(pub const fn $name(mut self, $($arg: $ty),*) -> Self {
            $(self.$($column).+ = $value;)*
            self
        })*
    };
}
pub(super) use setters;
