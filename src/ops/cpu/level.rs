//! Picks an instruction set at run time, and runs a kernel compiled for it.

use std::sync::OnceLock;

use candle_core::Result;

use super::vector::{Kernel, Vector};
use crate::ops::error::refuse;

/// Names a lower level than the best, to measure or to rule out an instruction set.
const OVERRIDE: &str = "CANDLE_ROPE_SIMD";

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub(in crate::ops) struct Level(InstructionSet);

#[derive(Clone, Copy, Debug)]
enum InstructionSet {
    /// A module built with simd128 never runs this, and is smaller without it.
    #[cfg(any(test, not(target_feature = "simd128")))]
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(target_feature = "simd128")]
    Simd128,
}

impl Level {
    /// Every level of this CPU with its name, the best first.
    pub fn available() -> Vec<(&'static str, Self)> {
        let mut levels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") && has!("f16c") {
                if has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl") {
                    levels.push(("avx512", Self(InstructionSet::Avx512)));
                }
                levels.push(("avx2", Self(InstructionSet::Avx2)));
            }
        }
        #[cfg(target_arch = "aarch64")]
        if std::arch::is_aarch64_feature_detected!("neon") {
            levels.push(("neon", Self(InstructionSet::Neon)));
        }
        // WebAssembly cannot ask: a module has these instructions if it was built with them.
        #[cfg(target_feature = "simd128")]
        levels.push(("simd128", Self(InstructionSet::Simd128)));
        #[cfg(any(test, not(target_feature = "simd128")))]
        levels.push(("scalar", Self(InstructionSet::Scalar)));
        levels
    }

    #[inline(always)]
    pub fn best() -> Result<Self> {
        static BEST: OnceLock<std::result::Result<Level, String>> = OnceLock::new();
        let chosen = BEST.get_or_init(Self::choose);
        match chosen {
            Ok(level) => Ok(*level),
            Err(message) => refuse!("rope: {message}"),
        }
    }

    #[cold]
    fn choose() -> std::result::Result<Self, String> {
        let levels = Self::available();
        let Some(wanted) = std::env::var_os(OVERRIDE).filter(|name| !name.is_empty()) else {
            return Ok(levels[0].1);
        };
        let level = levels.iter().find(|(name, _)| wanted == *name);
        level.map(|(_, level)| *level).ok_or_else(|| {
            let names: Vec<_> = levels.iter().map(|(name, _)| name).collect();
            format!("{OVERRIDE} must be one of {names:?} on this CPU, got {wanted:?}")
        })
    }

    /// # Safety
    ///
    /// The kernel's pointers must be valid as its type states.
    #[inline(always)]
    pub(super) unsafe fn run(self, kernel: impl Kernel) {
        // SAFETY: only `available` makes a `Level`, after finding the features that it needs, and
        // the kernel's pointers are valid.
        unsafe {
            match self.0 {
                #[cfg(any(test, not(target_feature = "simd128")))]
                InstructionSet::Scalar => run_apart::<super::vector::Scalar<f32>>(kernel),
                #[cfg(target_arch = "x86_64")]
                InstructionSet::Avx2 => super::x86::run_avx2(kernel),
                #[cfg(target_arch = "x86_64")]
                InstructionSet::Avx512 => super::x86::run_avx512(kernel),
                #[cfg(target_arch = "aarch64")]
                InstructionSet::Neon => run_apart::<super::neon::Neon>(kernel),
                #[cfg(target_feature = "simd128")]
                InstructionSet::Simd128 => run_apart::<super::wasm::Simd128>(kernel),
            }
        }
    }
}

/// Keeps the code of a level that needs no target features out of the callers of the others.
///
/// # Safety
///
/// The CPU must support `V`, and the kernel's pointers be valid as its type states.
#[inline(never)]
unsafe fn run_apart<V: Vector<Float = f32>>(kernel: impl Kernel) {
    // SAFETY: the CPU supports `V`, and the kernel's pointers are valid.
    unsafe { kernel.run::<V>() }
}
