//! Every back end against the reference, with three operands, norms and paged caches.

mod served;

use candle_core::{DType, Device, Result, Tensor};
use proptest::prelude::*;
use proptest::sample::select;

use super::back_ends::{ALL, BackEnd};
use super::cases;
use super::samples::{DTYPES, Memory, Placed, bits, channels, memory, noise, values};
use crate::HeadLayout;
use crate::ops::{Channels, Job, Norm, Turn, Window, reference, table_dtype};

const CPU: &Device = &Device::Cpu;

#[derive(Clone, Debug)]
struct Case {
    dtype: DType,
    channels: Channels,
    layout: HeadLayout,
    batch: usize,
    tokens: usize,
    operands: [Operand; 3],
}

#[derive(Clone, Debug)]
struct Operand {
    heads: usize,
    /// The head size of one that is only copied.
    copied: Option<usize>,
    memory: Memory,
    weight: Option<Weight>,
    target: Target,
    /// Of a view or of pages, where it is not the case's.
    stored: Option<Stored>,
}

#[derive(Clone, Copy, Debug)]
struct Stored {
    dtype: DType,
    scale: Option<f32>,
}

#[derive(Clone, Copy, Debug)]
struct Weight {
    is_f32: bool,
    adds_one: bool,
    offset: usize,
    stride: usize,
}

#[derive(Clone, Debug)]
enum Target {
    New,
    InPlace,
    View(Memory),
    Pages(Pages),
}

#[derive(Clone, Debug)]
struct Pages {
    block_size: usize,
    /// Of `[blocks, block_size, heads, dim / x, x]`.
    order: Vec<usize>,
    /// Ignored unless it divides the head.
    x: Option<usize>,
    slot_dtype: DType,
    is_shuffled: bool,
    slots_are_flat: bool,
}

prop_compose! {
    fn pages()(
        block_size in select(&[1, 3, 16][..]),
        order in prop_oneof![
            2 => Just(vec![0, 1, 2, 3, 4]),
            2 => Just(vec![0, 2, 3, 1, 4]),
            1 => Just(vec![0, 2, 3, 4, 1]),
            1 => Just(vec![0, 1, 2, 3, 4]).prop_shuffle(),
        ],
        x in prop::option::of(select(&[1, 2, 4, 8, 8, 16][..])),
        slot_dtype in select(&[DType::U32, DType::I32, DType::I64][..]),
        is_shuffled: bool,
        slots_are_flat: bool,
    ) -> Pages {
        Pages { block_size, order, x, slot_dtype, is_shuffled, slots_are_flat }
    }
}

fn stored() -> impl Strategy<Value = Stored> {
    // The scales put values of about 1 past fp8's largest, in its middle and among its subnormals.
    let fp8 = select(&[0.001, 0.125, 0.3, 50.0][..]).prop_map(|scale| (DType::F8E4M3, Some(scale)));
    let float = select(&DTYPES[..]).prop_map(|dtype| (dtype, None));
    prop_oneof![2 => float, 1 => fp8].prop_map(|(dtype, scale)| Stored { dtype, scale })
}

prop_compose! {
    fn operand()(
        heads in 1..4usize,
        copied in prop::option::weighted(0.3, select(&[1, 5, 24, 64, 136][..])),
        memory in memory(),
        weight in prop::option::weighted(0.6, (any::<bool>(), any::<bool>(), 0..8usize)),
        target in prop_oneof![
            1 => Just(Target::New),
            1 => Just(Target::InPlace),
            1 => memory().prop_map(Target::View),
            2 => pages().prop_map(Target::Pages),
        ],
        stored in prop::option::weighted(0.6, stored()),
    ) -> Operand {
        let stored = stored.filter(|_| matches!(target, Target::View(_) | Target::Pages(_)));
        let weight = weight.map(|(is_f32, adds_one, place)| Weight {
            is_f32,
            adds_one,
            offset: usize::from(place == 0),
            stride: 1 + usize::from(place == 1),
        });
        Operand { heads, copied, memory, weight, target, stored }
    }
}

prop_compose! {
    fn case()(
        dtype in select(&DTYPES[..]),
        channels in channels(),
        layout in select(&[HeadLayout::HeadsFirst, HeadLayout::TokensFirst][..]),
        batch in 1..3usize,
        tokens in prop_oneof![4 => 1..4usize, 1 => 9..12usize],
        operands in [operand(), operand(), operand()],
    ) -> Case {
        Case { dtype, channels, layout, batch, tokens, operands }
    }
}

/// An operand's tensors on one device. Views are heads first, whatever the case's layout.
struct Tensors {
    src: Placed,
    norm: Option<Norm>,
    dst: Option<Placed>,
    slots: Option<(Vec<i64>, Tensor)>,
}

impl Case {
    fn turn(&self) -> Turn {
        Turn {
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
        noise(&dims, table_dtype(self.dtype), 9)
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
            let stored = noise(&[weight.offset + head_dim, weight.stride], dtype, seed + 1)?;
            let column = stored.to_device(device)?.get_on_dim(1, 0)?;
            Ok(Norm {
                weight: column.narrow(0, weight.offset, head_dim)?,
                eps: 1e-3,
                adds_one: weight.adds_one,
            })
        };
        let mut tensors = Tensors {
            src: operand.memory.place(&dims, self.dtype, seed, device)?,
            norm: operand.weight.map(norm).transpose()?,
            dst: None,
            slots: None,
        };
        let Stored { dtype, .. } = self.stored(index);
        match &operand.target {
            Target::New | Target::InPlace => {}
            Target::View(memory) => {
                tensors.dst = Some(memory.place(&dims, dtype, seed + 2, device)?)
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
        let mut x = tensors.src.view.clone();
        if let Some(norm) = &tensors.norm {
            x = reference::norm(norm, &x)?;
        }
        if operand.copied.is_none() {
            x = reference::rotate(&self.turn(), &self.table()?, &x)?;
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
        let swap = |view: &Tensor, tensors: &Tensors| match tensors.slots {
            Some(_) => view.clone(),
            None => self.swap_layout(view).unwrap(),
        };
        let all = tensors.each_ref();
        let sources = all.map(|x| self.swap_layout(&x.src.view).unwrap());
        let destinations = all.map(|x| x.dst.as_ref().map(|dst| swap(&dst.view, x)));
        let jobs = [0, 1, 2].map(|i| Job {
            norm: all[i].norm.as_ref(),
            turns: self.operands[i].copied.is_none(),
            dst: match self.operands[i].target {
                Target::InPlace => Some(&sources[i]),
                _ => destinations[i].as_ref(),
            },
            slots: all[i].slots.as_ref().map(|(_, slots)| slots),
            scale: self.stored(i).scale,
            ..Job::rotated("x", &sources[i])
        });
        let table = self.table()?.to_device(back_end.device())?;
        let results = back_end.rotate(&self.turn(), &table, jobs)?;
        Ok([0, 1, 2].map(|i| swap(&results[i], all[i])))
    }

    fn run(&self) -> Result<()> {
        let on = |device| [0, 1, 2].map(|index| self.tensors(index, device).unwrap());
        let before = on(CPU);
        let wanted = [0, 1, 2].map(|index| self.wanted(index, &before[index]).unwrap());
        let mut first_on_cpu = [None, None, None];
        let supports = |back_end: &&BackEnd| {
            back_end.supports(self.dtype) && (0..3).all(|i| back_end.supports(self.stored(i).dtype))
        };
        for back_end in ALL.iter().filter(supports) {
            let after = on(back_end.device());
            for (i, result) in self.results(back_end, &after)?.iter().enumerate() {
                let operand = &self.operands[i];
                assert_within(back_end, result, &wanted[i])?;
                if back_end.device().is_cpu() {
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
