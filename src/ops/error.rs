//! Errors whose code stays out of the way of a call that succeeds.
//!
//! In a model, the matmuls between two calls push the op's code out of the caches. One token's time
//! then depends on how many lines of code the call touches.

use std::fmt::Arguments;

use candle_core::Error;

/// As Candle's `bail!`, but that the compiler knows the branch to be rare.
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::ops::error::refusal(format_args!($($message)+)))
    };
}
pub(super) use refuse;

#[cold]
#[inline(never)]
pub(super) fn refusal(message: Arguments) -> Error {
    Error::Msg(message.to_string()).bt()
}
