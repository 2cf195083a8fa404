//! Runs a plan on copies of its tensors, and copies the results into their destinations.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::arithmetic;
use super::copies::{device, gather, read_back, write};
use crate::ops::plan::{OperandPlan, Pages, Plan, buffer};
use crate::ops::storage::{Buffers, Contents, Held};
use crate::ops::table::{self, Angles, IdKind, TablePlan};
use crate::ops::table_dtype;

/// Makes every result before it writes any, so that a refusal changes no tensor.
pub(in crate::ops) fn rotate(plan: &Plan, buffers: &mut Buffers) -> Result<()> {
    let mut results = Vec::new();
    for (i, operand) in plan.operands.iter().enumerate() {
        if operand.heads > 0 {
            let slots = operand.pages.map(|pages| slots(plan, &pages, buffers, i));
            let slots = slots.transpose()?;
            results.push((i, result(plan, buffers, i, slots.as_deref())?, slots));
        }
    }
    for (i, result, slots) in results {
        let operand = &plan.operands[i];
        let (at, dst) = (operand.dst, held(buffers, buffer::DST[i])?);
        let strides = [at.batch, at.head, at.token, at.channel];
        match operand.pages.zip(slots) {
            Some((pages, slots)) => fill_pages(operand, &pages, &slots, &result, dst)?,
            None => write(&result, dst, at.offset, &strides)?,
        }
    }
    Ok(())
}

/// Computes the table on the host, in f64, since Candle's own sine is not exact at large angles.
pub(in crate::ops) fn table(
    plan: &TablePlan,
    angles: &Angles,
    buffers: &mut Buffers,
) -> Result<()> {
    let dims = [
        (plan.batch, plan.batch_stride),
        (plan.tokens, plan.token_stride),
        (angles.axis_count, plan.axis_stride),
    ];
    let ids = match plan.id_kind {
        IdKind::Absent => Tensor::zeros(dims.map(|dim| dim.0).to_vec(), DType::F64, &Device::Cpu)?,
        _ => read_back(buffers.get(table::buffer::IDS)?, plan.id_offset, &dims)?,
    };
    let (mut cosines, mut sines) = (Vec::new(), Vec::new());
    for (batch, row) in ids
        .to_dtype(DType::F64)?
        .to_vec3::<f64>()?
        .iter()
        .enumerate()
    {
        for (token, ids) in row.iter().enumerate() {
            let counted = (plan.start + plan.step * token as i64) as f64;
            let segment = angles.segment(batch * plan.tokens + token);
            for (frequency, &axis) in std::iter::zip(&segment.steps.radians, &angles.axes) {
                let (sin, cos) = ((ids[axis] + counted) * frequency).sin_cos();
                cosines.push(cos * segment.scale);
                sines.push(sin * segment.scale);
            }
        }
    }
    cosines.append(&mut sines);
    let dst = held(buffers, table::buffer::TABLE)?;
    let table = Tensor::new(cosines, &Device::Cpu)?.to_dtype(dst.dtype())?;
    write(&table.to_device(&dst.device())?, dst, 0, &[1])
}

/// Candle has no cast to fp8 on a GPU, and its casts from f64 to 16 bits round twice.
pub(in crate::ops) fn converts(from: DType, to: DType) -> bool {
    !matches!(
        (from, to),
        (_, DType::F8E4M3) | (DType::F64, DType::BF16 | DType::F16)
    )
}

/// What operand `i` becomes, as `[batch, heads, tokens, head_dim]` in the dtype of its destination.
fn result(plan: &Plan, buffers: &Buffers, i: usize, slots: Option<&[Vec<i64>]>) -> Result<Tensor> {
    let (operand, src) = (&plan.operands[i], buffers.get(buffer::SRC[i])?);
    let (at, channels) = (operand.src, operand.channels);
    let (wide, dtype) = (
        table_dtype(src.dtype()),
        buffers.get(buffer::DST[i])?.dtype(),
    );
    if !converts(src.dtype(), dtype) {
        bail!("Candle's ops cannot round {:?} to {dtype:?}", src.dtype())
    }
    let dims = [
        (plan.batch, at.batch),
        (operand.heads, at.head),
        (plan.tokens, at.token),
        (channels.head_dim, at.channel),
    ];
    let given = match operand.pages.zip(slots).filter(|_| operand.in_cache) {
        Some((pages, slots)) => read_pages(operand, &pages, slots, src)?,
        None => gather(src, at.offset, &dims)?,
    };
    let mut x = given.to_dtype(wide)?;
    if let Some(norm) = operand.norm {
        let dims = [(norm.heads(operand) * channels.head_dim, norm.weight_stride)];
        let weight = gather(buffers.get(buffer::WEIGHT[i])?, norm.weight_offset, &dims)?;
        let by_token = x.transpose(1, 2)?;
        let spans = by_token.reshape(((), dims[0].0))?;
        let normed = arithmetic::norm(&spans, &weight.to_dtype(wide)?, norm.eps, norm.adds_one)?;
        x = normed.reshape(by_token.shape())?.transpose(1, 2)?;
    }
    if channels.pairs > 0 {
        let dims = [
            (plan.batch, plan.table_batch_stride),
            (plan.tokens, plan.table_token_stride),
            (channels.pairs, 1),
        ];
        let rows = |buffer, offset| gather(buffers.get(buffer)?, offset, &dims)?.to_dtype(wide);
        let cos = (rows(buffer::TABLE, plan.cos_offset)? * plan.scales[0])?;
        let sin = (rows(buffer::SIN, plan.sin_offset)? * plan.scales[1])?;
        x = arithmetic::rotate(&x, &cos, &sin, channels)?;
    }
    let x = x.to_dtype(dtype)?;
    let (start, end) = (channels.start, channels.start + 2 * channels.pairs);
    if operand.norm.is_some()
        || dtype == wide
        || dtype != given.dtype()
        || end - start == channels.head_dim
    {
        return Ok(x);
    }
    // Two casts could change a NaN, and channels that are not rotated keep their bits.
    let parts = [
        (&given, 0..start),
        (&x, start..end),
        (&given, end..channels.head_dim),
    ];
    let parts = parts.into_iter().filter(|(_, range)| !range.is_empty());
    let parts = parts.map(|(x, range)| x.narrow(3, range.start, range.len())?.contiguous());
    Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 3)
}

fn slots(plan: &Plan, pages: &Pages, buffers: &Buffers, i: usize) -> Result<Vec<Vec<i64>>> {
    let dims = [
        (plan.batch, pages.slot_batch_stride),
        (plan.tokens, pages.slot_token_stride),
    ];
    let slots = read_back(buffers.get(buffer::SLOTS[i])?, pages.slot_offset, &dims)?;
    let slots = slots.to_dtype(DType::I64)?.to_vec2::<i64>()?;
    let used = slots
        .iter()
        .flatten()
        .filter_map(|&slot| u64::try_from(slot).ok());
    crate::ops::slots::check(used, pages.blocks, pages.block_size)?;
    Ok(slots)
}

/// Where a checked slot's first head begins, unless its token is skipped.
fn slot_offset(operand: &OperandPlan, pages: &Pages, slot: i64) -> Option<usize> {
    let (slot, at, size) = (usize::try_from(slot).ok()?, operand.dst, pages.block_size);
    Some(at.offset + slot / size * at.batch + slot % size * at.token)
}

/// The keys in a cache's slots, as `[batch, heads, tokens, head_dim]`. A skipped token has zeros.
fn read_pages(
    operand: &OperandPlan,
    pages: &Pages,
    slots: &[Vec<i64>],
    cache: Contents,
) -> Result<Tensor> {
    let (at, heads, head_dim) = (operand.dst, operand.heads, operand.channels.head_dim);
    let dims = [
        (heads, at.head),
        (head_dim / pages.run, pages.run_stride),
        (pages.run, at.channel),
    ];
    let skipped = Tensor::zeros(&dims.map(|dim| dim.0), cache.dtype(), &device(cache))?;
    let keys = slots
        .iter()
        .flatten()
        .map(|&slot| match slot_offset(operand, pages, slot) {
            Some(offset) => gather(cache, offset, &dims),
            None => Ok(skipped.clone()),
        });
    let keys = Tensor::cat(&keys.collect::<Result<Vec<_>>>()?, 0)?;
    keys.reshape((slots.len(), (), heads, head_dim))?
        .transpose(1, 2)
}

fn fill_pages(
    operand: &OperandPlan,
    pages: &Pages,
    slots: &[Vec<i64>],
    result: &Tensor,
    dst: &mut Held,
) -> Result<()> {
    let strides = [operand.dst.head, pages.run_stride, operand.dst.channel];
    for (batch, slots) in slots.iter().enumerate() {
        for (token, &slot) in slots.iter().enumerate() {
            if let Some(offset) = slot_offset(operand, pages, slot) {
                let heads = result.get(batch)?.get_on_dim(1, token)?;
                let runs = heads.reshape((operand.heads, (), pages.run))?;
                write(&runs, dst, offset, &strides)?;
            }
        }
    }
    Ok(())
}

fn held<'a, 'b>(buffers: &'a mut Buffers<'b>, buffer: usize) -> Result<&'a mut Held<'b>> {
    match &mut buffers.held[buffers.owner[buffer]] {
        Some(held) => Ok(held),
        None => bail!("rope: buffer {buffer} is not in use"),
    }
}
