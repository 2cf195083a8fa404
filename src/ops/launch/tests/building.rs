//! Every kernel builds, so that no other test passes on the portable path unawares.

use candle_core::{Device, Result};

use crate::KernelPath;
use crate::ops::launch::{Kernel, Variant};
use crate::ops::plan::Format;

fn kernels(formats: &[Format]) -> Vec<Kernel> {
    let mut kernels = vec![Kernel::table(false)];
    kernels.extend(formats.contains(&Format::F64).then(|| Kernel::table(true)));
    for &format in formats {
        let is_16_bit = matches!(format, Format::BF16 | Format::F16);
        for (variant, interleaved, narrow_table) in [
            (Variant::Packed, false, false),
            (Variant::Packed, true, false),
            (Variant::Packed, false, is_16_bit),
            (Variant::Packed, true, is_16_bit),
            (Variant::Fused, false, false),
            (Variant::Fused, true, false),
            (Variant::Strided, false, false),
            (Variant::Wide, false, false),
        ] {
            kernels.push(Kernel {
                variant,
                format,
                interleaved,
                narrow_table,
            });
        }
    }
    kernels
}

#[cfg(feature = "metal")]
#[test]
fn every_kernel_builds_on_metal() -> Result<()> {
    let device = Device::new_metal(0)?;
    for kernel in kernels(&[Format::F32, Format::BF16, Format::F16]) {
        crate::ops::metal::Pipeline::get(device.as_metal_device()?, kernel)?;
    }
    assert_eq!(KernelPath::of(&device)?, KernelPath::Fused);
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn every_kernel_builds_on_cuda() -> Result<()> {
    let device = Device::new_cuda(0)?;
    let stream = device.as_cuda_device()?.cuda_stream();
    for kernel in kernels(&[Format::F32, Format::BF16, Format::F16, Format::F64]) {
        crate::ops::cuda::function(stream.context(), kernel)?;
    }
    assert_eq!(KernelPath::of(&device)?, KernelPath::Fused);
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
fn nvrtc_makes_machine_code_for_a_gpu_it_knows_and_ptx_for_a_later_one() -> Result<()> {
    use crate::ops::cuda::compile;

    assert!(compile(75, "F16_KERNELS")?.unwrap().starts_with(b"\x7fELF"));
    for (architecture, target) in [(79, 75), (85, 80)] {
        let ptx = String::from_utf8(compile(architecture, "BF16_KERNELS")?.unwrap()).unwrap();
        assert!(ptx.contains(&format!(".target sm_{target}")));
        assert!(ptx.contains(".entry rope_packed_bf16") && !ptx.contains("rope_packed_f32"));
        assert_eq!(ptx.contains("cvt.rn.bf16x2.f32"), target >= 80);
    }
    let rejection = compile(61, "F32_KERNELS")?.unwrap_err();
    assert!(rejection.0.contains("got sm_61"));
    Ok(())
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "writes machine code into ROPE_CUBIN_FOLDER, for .ci/cuda to inspect"]
fn nvrtc_compiles_for_the_gpus_of_servers() -> Result<()> {
    let folder = std::path::PathBuf::from(std::env::var_os("ROPE_CUBIN_FOLDER").unwrap());
    for architecture in [80, 90, 100] {
        let groups = "F32_KERNELS BF16_KERNELS F16_KERNELS F64_KERNELS";
        let cubin = crate::ops::cuda::compile(architecture, groups)?.unwrap();
        assert!(cubin.starts_with(b"\x7fELF"));
        std::fs::write(folder.join(format!("nvrtc-{architecture}.cubin")), cubin)?;
    }
    Ok(())
}
