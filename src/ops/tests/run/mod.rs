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
        x in prop::option::of(select(&[1, 2, 4, 8, 8][..])),
        slot_dtype in select(&[DType::U32, DType::I32, DType::I64][..]),
        is_shuffled: bool,
        slots_are_flat: bool,
    ) -> Pages {
        Pages { block_size, order, x, slot_dtype, is_shuffled, slots_are_flat }
    }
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
    ) -> Operand {
        let weight = weight.map(|(is_f32, adds_one, place)| Weight {
            is_f32,
            adds_one,
            offset: usize::from(place == 0),
            stride: 1 + usize::from(place == 1),
        });
        Operand { heads, copied, memory, weight, target }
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
        match &operand.target {
            Target::New | Target::InPlace => {}
            Target::View(memory) => {
                tensors.dst = Some(memory.place(&dims, self.dtype, seed + 2, device)?)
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
                let mut cache = memory.place(&dims, self.dtype, seed + 2, device)?;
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

    /// What the operand's result or destination must hold, heads first.
    fn wanted(&self, index: usize, tensors: &Tensors) -> Result<Vec<f64>> {
        let mut x = tensors.src.view.clone();
        if let Some(norm) = &tensors.norm {
            x = reference::norm(norm, &x)?;
        }
        if self.operands[index].copied.is_none() {
            x = reference::rotate(&self.turn(), &self.table()?, &x)?;
        }
        if let (Some(cache), Some((slots, _))) = (&tensors.dst, &tensors.slots) {
            x = reference::fill_pages(&cache.view, slots, &x)?;
        }
        values(&x)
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
            name: "x",
            src: &sources[i],
            norm: all[i].norm.as_ref(),
            turns: self.operands[i].copied.is_none(),
            dst: match self.operands[i].target {
                Target::InPlace => Some(&sources[i]),
                _ => destinations[i].as_ref(),
            },
            slots: all[i].slots.as_ref().map(|(_, slots)| slots),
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
        for back_end in ALL.iter().filter(|back_end| back_end.supports(self.dtype)) {
            let after = on(back_end.device());
            for (i, result) in self.results(back_end, &after)?.iter().enumerate() {
                let operand = &self.operands[i];
                let is_exact = operand.copied.is_some() && operand.weight.is_none();
                assert_close(back_end, result, &wanted[i], is_exact)?;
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

/// Checks that `got` is rounded once from the reference, with its NaNs and infinities.
fn assert_close(back_end: &BackEnd, got: &Tensor, wanted: &[f64], is_exact: bool) -> Result<()> {
    // Normed values reach 4 and more, and the sum of squares has a rounding error of its own.
    let (rounding, arithmetic) = match got.dtype() {
        _ if is_exact => (0.0, 0.0),
        DType::BF16 => (2f64.powi(-8), 2e-6),
        DType::F16 => (2f64.powi(-11), 2e-6),
        DType::F32 => (0.0, 2e-6),
        _ => (0.0, 1e-14),
    };
    assert_eq!(got.elem_count(), wanted.len());
    for (i, (got, &wanted)) in values(got)?.into_iter().zip(wanted).enumerate() {
        let is_close = match wanted.is_finite() {
            true => (got - wanted).abs() <= rounding * wanted.abs() + arithmetic,
            false => got == wanted || (got.is_nan() && wanted.is_nan()),
        };
        assert!(
            is_close,
            "{back_end:?} differs from the reference at {i}: {got} for {wanted}"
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
    #![proptest_config(cases(150))]

    #[test]
    fn three_operands_agree_with_the_reference(case in case()) {
        case.run().unwrap();
    }
}
