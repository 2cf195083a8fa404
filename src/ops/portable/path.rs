//! Tells a caller whether a device runs our kernels.

use candle_core::{Device, Result};

/// How the op runs on a device.
///
/// GPU kernels are compiled while the program runs. If a GPU's compiler rejects one, the calls that
/// need it run in Candle's ordinary ops, which is several times slower. A program that cares should
/// ask, and say so:
///
/// ```
/// # use candle_core::Device;
/// use candle_rope::KernelPath;
///
/// # let device = Device::Cpu;
/// if let KernelPath::Portable { reason, .. } = KernelPath::of(&device)? {
///     eprintln!("RoPE runs without its kernels: {reason}");
/// }
/// # assert_eq!(KernelPath::of(&device)?, KernelPath::Fused);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// The environment variable `CANDLE_ROPE_GPU` overrides the choice. `portable` always takes that
/// path on a GPU, and `fused` makes a rejected kernel an error.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelPath {
    /// This crate's own kernels, as always on the CPU.
    Fused,
    /// Candle's ordinary ops, for some calls or for all.
    #[non_exhaustive]
    Portable {
        /// The message of the compiler or the driver, or the setting that asked for this path.
        reason: String,
    },
}

impl KernelPath {
    /// The path of `device`, which is [`Portable`](Self::Portable) once any kernel is rejected.
    ///
    /// This has the compiler read the whole source, if it has not yet. But each kernel's machine
    /// code is made on first use, so ask after a forward pass to be sure of a model's own calls.
    pub fn of(device: &Device) -> Result<Self> {
        let reason: Option<String> = match device {
            Device::Cpu => None,
            #[cfg(feature = "cuda")]
            Device::Cuda(device) => crate::ops::cuda::rejection(device)?,
            #[cfg(feature = "metal")]
            Device::Metal(device) => crate::ops::metal::rejection(device)?,
            device => return Err(crate::ops::missing_back_end(device)),
        };
        Ok(reason.map_or(Self::Fused, |reason| Self::Portable { reason }))
    }
}
