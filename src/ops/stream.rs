//! What CUDA's streams and graphs demand of the code around the op. Other devices demand nothing.

use candle_core::{Device, Result, bail};

/// Whether the device is recording a graph, so that its work will run only on each replay.
fn is_capturing(device: &Device) -> Result<bool> {
    match device {
        #[cfg(feature = "cuda")]
        Device::Cuda(device) => super::cuda::is_capturing(device),
        _ => Ok(false),
    }
}

/// Refuses to copy values to a device that is recording a graph. The graph would keep only their
/// address on the host, and replay with whatever lay there by then.
pub(crate) fn check_upload(device: &Device) -> Result<()> {
    if is_capturing(device)? {
        bail!(
            "rope: while a CUDA graph is captured, positions, deltas and slots must be a tensor on \
             the device, got values to upload from the host, which a replay cannot read"
        )
    }
    Ok(())
}

/// Waits until any thread may read what this one has just made on the device, since on CUDA each
/// may have a stream of its own. A graph that is being recorded has nothing to wait for.
pub(crate) fn share_with_threads(device: &Device) -> Result<()> {
    // Metal has one queue, and synchronizing it would drop the fences of other threads' work.
    if device.is_cuda() && !is_capturing(device)? {
        device.synchronize()?;
    }
    Ok(())
}
