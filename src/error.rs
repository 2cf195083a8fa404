//! The errors of the calls that touch no tensor.

use std::fmt;

/// The result of a call that touches no tensor.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a config could not be read or used. It displays as one line, and `?` turns it into Candle's
/// error.
///
/// ```
/// use candle_rope::{ErrorKind, RopeConfig};
///
/// let error = RopeConfig::from_json(r#"{"model_type": "my_model"}"#).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::UnknownModel);
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// What a program can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The crate does not know the model, or cannot tell which model the file describes. Fall back
    /// on your own code, or state the rotation.
    UnknownModel,
    /// The model, or the tower or layer that was asked for, does not rotate q and k.
    NoRotation,
    /// The model is known, but the crate cannot express what it does with positions.
    Unsupported,
    /// The file does not settle a question. The message gives the call that does.
    ChoiceNeeded,
    /// A value or an argument is missing, malformed, misspelt or at odds with another.
    BadValue,
    /// The input is beyond one of the crate's limits, which are far above real use.
    Limit,
    /// The file could not be read.
    Io,
}

impl Error {
    /// What a program can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self { kind, message }
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// Puts words in front of the message.
    pub(crate) fn after(self, context: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{context} {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// `unwrap` and `main` print this form, so the advice in it is not escaped.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error)
    }
}

#[cfg(feature = "candle")]
impl From<Error> for candle_core::Error {
    fn from(error: Error) -> Self {
        Self::msg(error)
    }
}

/// Returns an error of the kind that is named first, as in `bail!(Limit: "..")`, or else a
/// `BadValue`.
macro_rules! bail {
    ($kind:ident: $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+)))
    };
    ($($message:tt)+) => {
        $crate::error::bail!(BadValue: $($message)+)
    };
}
pub(crate) use bail;
