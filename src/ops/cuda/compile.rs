//! Compiles `kernels/rope.cu` with NVRTC.

use std::ffi::{CString, c_char};

use candle_core::cuda::cudarc::nvrtc::result::{self as nvrtc, NvrtcError};
use candle_core::cuda::cudarc::nvrtc::sys::{self, nvrtcProgram, nvrtcResult};
use candle_core::{Error, Result};

use crate::ops::launch::{Compiled, HEADERS, Rejection};

const SOURCE: &str = include_str!("../../../kernels/rope.cu");
/// The first architecture whose kernels can index their arguments without a copy.
const OLDEST: i32 = 70;

/// The kernels of one of the source's groups, as the driver loads them.
///
/// That is machine code if NVRTC knows the architecture, since a driver that is older than the
/// toolkit rejects its PTX. For a newer GPU it is PTX, which the driver finishes.
pub(in crate::ops) fn compile(architecture: i32, group: &str) -> Result<Compiled<Vec<u8>>> {
    let known = known_architectures().map_err(Error::wrap)?;
    let usable = known
        .iter()
        .filter(|sm| (OLDEST..=architecture).contains(sm));
    let Some(&target) = usable.max() else {
        return Ok(Err(Rejection(format!(
            "the GPU must be sm_{OLDEST} or later and known to NVRTC, {known:?}, got \
             sm_{architecture}"
        ))));
    };
    let is_known = target == architecture;
    let kind = if is_known { "sm" } else { "compute" };
    let options = [
        // Before CUDA 12, NVRTC's default is a dialect too old for the source.
        "--std=c++17".to_string(),
        format!("--gpu-architecture={kind}_{target}"),
        format!("-DROPE_WANTED={group}"),
    ];
    let source = CString::new([HEADERS, SOURCE].concat()).map_err(Error::wrap)?;
    let program = Program(nvrtc::create_program(&source, Some(c"rope.cu")).map_err(Error::wrap)?);
    // SAFETY: the program is alive, and each pair of functions measures and then fills one output.
    let built = unsafe {
        match nvrtc::compile_program(program.0, &options) {
            Ok(()) if is_known => {
                (program.read(sys::nvrtcGetCUBINSize, sys::nvrtcGetCUBIN)).map(Ok)
            }
            Ok(()) => (program.read(sys::nvrtcGetPTXSize, sys::nvrtcGetPTX)).map(Ok),
            Err(error @ NvrtcError(nvrtcResult::NVRTC_ERROR_OUT_OF_MEMORY)) => Err(error),
            Err(NvrtcError(status)) => {
                let log = program.read(sys::nvrtcGetProgramLogSize, sys::nvrtcGetProgramLog);
                log.map(|log| Err(rejection(status, &log)))
            }
        }
    };
    built.map_err(Error::wrap)
}

fn rejection(status: nvrtcResult, log: &[u8]) -> Rejection {
    let log = String::from_utf8_lossy(log);
    let log = log.trim_end_matches(['\0', '\n']);
    Rejection(format!("NVRTC rejected the kernels with {status:?}: {log}"))
}

/// cudarc's safe wrapper gives only PTX.
struct Program(nvrtcProgram);

impl Program {
    /// # Safety
    ///
    /// `fill` must write no more bytes than `measure` says.
    unsafe fn read(
        &self,
        measure: unsafe fn(nvrtcProgram, *mut usize) -> nvrtcResult,
        fill: unsafe fn(nvrtcProgram, *mut c_char) -> nvrtcResult,
    ) -> std::result::Result<Vec<u8>, NvrtcError> {
        let mut len = 0;
        // SAFETY: the call writes one integer.
        unsafe { measure(self.0, &mut len) }.result()?;
        let mut bytes = vec![0u8; len];
        // SAFETY: `bytes` has the length that `measure` gave, and `fill` writes no more.
        unsafe { fill(self.0, bytes.as_mut_ptr().cast()) }.result()?;
        Ok(bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: it is not used again. The call fails only for a program that is not valid.
        let _ = unsafe { nvrtc::destroy_program(self.0) };
    }
}

fn known_architectures() -> std::result::Result<Vec<i32>, NvrtcError> {
    let mut count = 0;
    // SAFETY: the call writes one integer.
    unsafe { sys::nvrtcGetNumSupportedArchs(&mut count) }.result()?;
    let mut architectures = vec![0; count as usize];
    // SAFETY: the call writes `count` integers.
    unsafe { sys::nvrtcGetSupportedArchs(architectures.as_mut_ptr()) }.result()?;
    Ok(architectures)
}
