//! Every back end against the reference, with three operands, norms and paged caches.

mod case;
mod in_cache;
mod served;

use candle_core::{DType, Device, Result, Tensor};
use proptest::prelude::*;

use super::back_ends::{ALL, BackEnd};
use super::cases;
use super::samples::{Memory, Placed, bits, noise, values};
use crate::HeadLayout;
use crate::ops::{Job, Norm, Rotary, Table, Window, reference, table_dtype};
use case::{Case, Pages, Stored, Target, Weight, case};

const CPU: &Device = &Device::Cpu;

/// An operand's tensors on one device. Views are heads first, whatever the case's layout.
struct Tensors {
    /// A flat one is `[batch, 1, tokens, heads * head_dim]`.
    src: Placed,
    norm: Option<Norm>,
    dst: Option<Placed>,
    /// The longer cache that `dst` is a part of.
    cache: Option<Tensor>,
    slots: Option<(Vec<i64>, Tensor)>,
}

impl Case {
    fn rotary(&self) -> Rotary {
        Rotary {
            channels: self.channels,
            layout: self.layout,
            window: Window::Tokens {
                first: 0,
                count: self.tokens,
            },
            cos_scale: 1.1,
            sin_scale: -1.1,
        }
    }

    fn table(&self) -> Result<Tensor> {
        let dims = [2, self.batch, self.tokens, self.channels.pairs];
        let wide = table_dtype(self.dtype);
        noise(
            &dims,
            if self.angles_are_apart {
                self.dtype
            } else {
                wide
            },
            9,
        )?
        .to_dtype(wide)
    }

    /// The same angles as two tensors, each with an offset of its own and rows to spare.
    fn cos_and_sin(&self, device: &Device) -> Result<[Tensor; 2]> {
        let dtype = match device.is_cpu() {
            true => table_dtype(self.dtype),
            false => self.dtype,
        };
        let plane = |index: usize| {
            let rows = self.table()?.get(index)?.pad_with_zeros(1, 0, 2)?;
            let stored = rows
                .flatten_all()?
                .pad_with_zeros(0, 3 * index, 0)?
                .to_dtype(dtype)?;
            let flat = stored
                .to_device(device)?
                .narrow(0, 3 * index, rows.elem_count())?;
            flat.reshape(&rows.dims()[usize::from(self.batch == 1)..])
        };
        Ok([plane(0)?, plane(1)?])
    }

    /// An operand's source on the CPU, with a dimension for its heads.
    fn split_source(&self, index: usize, src: &Placed) -> Result<Tensor> {
        let by_token = src.view.to_device(CPU)?.transpose(1, 2)?;
        let heads = self.operands[index].heads;
        by_token
            .reshape((self.batch, self.tokens, heads, ()))?
            .transpose(1, 2)
    }

    /// Between the case's layout and heads first, in either direction.
    fn swap_layout(&self, tensor: &Tensor) -> Result<Tensor> {
        match self.layout {
            HeadLayout::HeadsFirst => Ok(tensor.clone()),
            HeadLayout::TokensFirst => tensor.transpose(1, 2),
        }
    }

    fn stored(&self, index: usize) -> Stored {
        self.operands[index].stored.unwrap_or(Stored {
            dtype: self.dtype,
            scale: None,
        })
    }

    fn tensors(&self, index: usize, device: &Device) -> Result<Tensors> {
        let (operand, seed) = (&self.operands[index], 10 * index as u64);
        let head_dim = operand.copied.unwrap_or(self.channels.head_dim);
        let dims = [self.batch, operand.heads, self.tokens, head_dim];
        let norm = |weight: Weight| -> Result<Norm> {
            let dtype = if weight.is_f32 {
                DType::F32
            } else {
                self.dtype
            };
            let len = head_dim * if weight.across_heads { dims[1] } else { 1 };
            let stored = noise(&[weight.offset + len, weight.stride], dtype, seed + 1)?;
            let column = stored.to_device(device)?.get_on_dim(1, 0)?;
            Ok(Norm {
                weight: column.narrow(0, weight.offset, len)?,
                eps: 1e-3,
                adds_one: weight.adds_one,
                across_heads: weight.across_heads,
            })
        };
        let src_dims = match operand.is_flat {
            true => [self.batch, 1, self.tokens, operand.heads * head_dim],
            false => dims,
        };
        let mut tensors = Tensors {
            src: operand.memory.place(&src_dims, self.dtype, seed, device)?,
            norm: operand.weight.map(norm).transpose()?,
            dst: None,
            cache: None,
            slots: None,
        };
        let Stored { dtype, .. } = self.stored(index);
        match &operand.target {
            Target::New | Target::InPlace => {}
            Target::View(memory) => {
                tensors.dst = Some(memory.place(&dims, dtype, seed + 2, device)?)
            }
            Target::At(memory, offset) => {
                let longer = [
                    dims[0],
                    dims[1],
                    offset + self.tokens + offset % 2,
                    head_dim,
                ];
                let Placed {
                    buffer,
                    view: cache,
                } = memory.place(&longer, dtype, seed + 2, device)?;
                let view = cache.narrow(2, *offset, self.tokens)?;
                (tensors.dst, tensors.cache) = (Some(Placed { buffer, view }), Some(cache));
            }
            Target::Pages(pages) => {
                let count = self.batch * self.tokens;
                let blocks = (count + 2).div_ceil(pages.block_size);
                let x = pages.x.filter(|x| head_dim.is_multiple_of(*x));
                let run = x.unwrap_or(head_dim);
                let dims = [blocks, pages.block_size, dims[1], head_dim / run, run];
                let memory = Memory {
                    order: pages.order.clone(),
                    margins: vec![1, 0, 0, 0, 0],
                };
                let mut cache = memory.place(&dims, dtype, seed + 2, device)?;
                if x.is_none() {
                    cache.view = cache.view.squeeze(3)?;
                } else if cache.view.is_contiguous() && dims[2] == dims[3] {
                    // In five dimensions it could be vLLM's without its `permute`, which is refused.
                    cache.view = cache.view.flatten_from(3)?;
                }
                tensors.dst = Some(cache);
                tensors.slots = Some(self.slots(pages, device)?);
            }
        }
        Ok(tensors)
    }

    fn slots(&self, pages: &Pages, device: &Device) -> Result<(Vec<i64>, Tensor)> {
        let count = self.batch * self.tokens;
        let mut slots: Vec<_> = (2..count as i64 + 2).collect();
        if pages.is_shuffled {
            slots.sort_by_key(|slot| slot * 37 % 11);
        }
        if pages.slot_dtype != DType::U32 {
            slots.iter_mut().skip(2).step_by(7).for_each(|s| *s = -*s);
        }
        // The second column of two, so that the slots have an offset and a stride.
        let stored = Tensor::from_iter(slots.iter().flat_map(|&slot| [0, slot]), CPU)?;
        let stored = stored.to_dtype(pages.slot_dtype)?.to_device(device)?;
        let tensor = match pages.slots_are_flat {
            true => stored.reshape((count, 2))?.get_on_dim(1, 1)?,
            false => (stored.reshape((self.batch, self.tokens, 2))?).get_on_dim(2, 1)?,
        };
        Ok((slots, tensor))
    }

    /// The least and the most that the operand's result or destination may hold, heads first.
    fn wanted(&self, index: usize, tensors: &Tensors) -> Result<[Tensor; 2]> {
        let operand = &self.operands[index];
        let mut x = self.split_source(index, &tensors.src)?;
        if let Some(norm) = &tensors.norm {
            x = reference::norm(norm, &x)?;
        }
        if operand.copied.is_none() {
            x = reference::rotate(&self.rotary(), &self.table()?, &x)?;
        }
        let is_exact = operand.copied.is_some() && operand.weight.is_none();
        let mut bounds = bounds(&x, self.dtype, self.stored(index), is_exact)?;
        if let (Some(cache), Some((slots, _))) = (&tensors.dst, &tensors.slots) {
            for bound in &mut bounds {
                *bound = reference::fill_pages(&cache.view, slots, bound)?;
            }
        }
        Ok(bounds)
    }

    /// Runs all three operands in one call, and returns their results, heads first.
    fn results(&self, back_end: &BackEnd, tensors: &[Tensors; 3]) -> Result<[Tensor; 3]> {
        let sources = [0, 1, 2].map(|i| match self.operands[i].is_flat {
            true => tensors[i].src.view.squeeze(1).unwrap(),
            false => self.swap_layout(&tensors[i].src.view).unwrap(),
        });
        let destinations = tensors.each_ref().map(|x| {
            let view = x.cache.as_ref().or(x.dst.as_ref().map(|dst| &dst.view))?;
            Some(match x.slots {
                Some(_) => view.clone(),
                None => self.swap_layout(view).unwrap(),
            })
        });
        let jobs = [0, 1, 2].map(|i| {
            let operand = &self.operands[i];
            Job {
                heads: operand.is_flat.then_some(operand.heads),
                norm: tensors[i].norm.as_ref(),
                rotates: operand.copied.is_none(),
                dst: match operand.target {
                    Target::InPlace => Some(&sources[i]),
                    _ => destinations[i].as_ref(),
                },
                offset: match operand.target {
                    Target::At(_, offset) => Some(offset),
                    _ => None,
                },
                slots: tensors[i].slots.as_ref().map(|(_, slots)| slots),
                scale: self.stored(i).scale,
                ..Job::rotated("x", &sources[i])
            }
        });
        let (rotary, device) = (self.rotary(), back_end.device());
        let results = if self.angles_are_apart {
            let [cos, sin] = &self.cos_and_sin(device)?;
            back_end.rotate(&rotary, Table::Apart { cos, sin }, jobs)?
        } else {
            back_end.rotate(&rotary, &self.table()?.to_device(device)?, jobs)?
        };
        Ok([0, 1, 2].map(|i| match &tensors[i].dst {
            Some(dst) => dst.view.clone(),
            None if jobs[i].dst.is_some() => self.split_source(i, &tensors[i].src).unwrap(),
            None => self.swap_layout(&results[i]).unwrap(),
        }))
    }

    fn run(&self) -> Result<()> {
        let on = |device| [0, 1, 2].map(|index| self.tensors(index, device).unwrap());
        let before = on(CPU);
        let wanted = [0, 1, 2].map(|index| self.wanted(index, &before[index]).unwrap());
        let mut first_on_cpu = [None, None, None];
        let supports = |back_end: &&BackEnd| {
            (0..3).all(|i| back_end.converts(self.dtype, self.stored(i).dtype))
        };
        for back_end in ALL.iter().filter(supports) {
            let after = on(back_end.device());
            for (i, result) in self.results(back_end, &after)?.iter().enumerate() {
                let operand = &self.operands[i];
                assert_within(back_end, result, &wanted[i])?;
                if matches!(back_end, BackEnd::Cpu(_)) {
                    let got = bits(result)?;
                    let first = first_on_cpu[i].get_or_insert(got.clone());
                    assert!(*first == got, "{back_end:?} differs from the first level");
                }
                let in_place = matches!(operand.target, Target::InPlace);
                assert_kept(&before[i].src, &after[i].src, in_place)?;
                if let (Some(before), Some(after)) = (&before[i].dst, &after[i].dst) {
                    assert_kept(before, after, true)?;
                }
            }
        }
        Ok(())
    }
}

/// The least and the most that is stored when the arithmetic comes near `exact`, and is rounded once.
fn bounds(exact: &Tensor, source: DType, stored: Stored, is_exact: bool) -> Result<[Tensor; 2]> {
    // Normed values reach 4 and more, and the sum of squares has a rounding error of its own.
    let error = match source {
        _ if is_exact => 0.0,
        DType::F64 => 1e-14,
        _ => 2e-6,
    };
    let round = |x| match stored.dtype == table_dtype(source) {
        true => x,
        false => reference::stored(x, source, stored.dtype, stored.scale),
    };
    let values = values(exact)?;
    let bound = |error: f64| {
        Tensor::from_iter(values.iter().map(|x| round(x + error)), CPU)?.reshape(exact.shape())
    };
    Ok([bound(-error)?, bound(error)?])
}

/// Checks that `got` lies within the bounds, and has their NaNs.
fn assert_within(back_end: &BackEnd, got: &Tensor, [least, most]: &[Tensor; 2]) -> Result<()> {
    assert_eq!(got.dims(), least.dims());
    let bounds = std::iter::zip(values(least)?, values(most)?);
    for (i, (got, (least, most))) in values(got)?.into_iter().zip(bounds).enumerate() {
        assert!(
            (least..=most).contains(&got) || (got.is_nan() && least.is_nan()),
            "{back_end:?} differs from the reference at {i}: {got} for {least} to {most}"
        );
    }
    Ok(())
}

/// Checks that a buffer has kept its bits, apart from its view if that was written.
fn assert_kept(before: &Placed, after: &Placed, view_is_written: bool) -> Result<()> {
    let (mut expected, got) = (bits(&before.buffer)?, bits(&after.buffer)?);
    if view_is_written {
        (before.view.strided_index()).for_each(|at| expected[at] = got[at]);
    }
    assert!(got == expected, "a write went outside its destination");
    Ok(())
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn three_operands_agree_with_the_reference(case in case()) {
        case.run().unwrap();
    }
}
