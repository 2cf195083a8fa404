//! The dtypes of the op, as enums that a match can exhaust.

use candle_core::DType;

/// The dtypes that kernels take, so that a match on one needs no default.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Format {
    F32,
    BF16,
    F16,
    F64,
}

impl Format {
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 => Some(Self::F32),
            DType::BF16 => Some(Self::BF16),
            DType::F16 => Some(Self::F16),
            DType::F64 => Some(Self::F64),
            _ => None,
        }
    }

    /// The format of the arithmetic, and of the table.
    pub fn computed_in(self) -> Self {
        match self {
            Self::F32 | Self::BF16 | Self::F16 => Self::F32,
            Self::F64 => Self::F64,
        }
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::BF16 => DType::BF16,
            Self::F16 => DType::F16,
            Self::F64 => DType::F64,
        }
    }
}

/// How a destination holds its values. Each is rounded once, to nearest even, from the f32 or f64
/// that it was computed in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stored {
    Float(Format),
    /// `x / scale`, saturated to ±448, for a scale that is finite and positive. NaN stays NaN.
    F8E4M3 {
        scale: f32,
    },
}

impl Default for Stored {
    fn default() -> Self {
        Self::Float(Format::F32)
    }
}
