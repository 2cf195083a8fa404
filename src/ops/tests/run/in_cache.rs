//! Every back end against the reference, for keys that are rotated where they lie.

use proptest::sample::select;

use super::case::pages;
use super::served::{MORE_THAN_A_BAND, served, with_caches};
use super::*;
use crate::ops::tests::samples::{DTYPES, memory};

/// The operand whose destination holds the keys.
const KEYS: usize = 1;

impl Case {
    /// The least and the most that the cache's view may hold after the move.
    fn moved(&self, rotary: &Rotary, before: &Tensors) -> Result<[Tensor; 2]> {
        let (stored, view) = (self.stored(KEYS), &before.dst.as_ref().unwrap().view);
        let mut keys = reference::widened(view)?;
        if let Some((slots, _)) = &before.slots {
            let read = Tensor::from_iter(slots.iter().map(|&slot| slot.max(0)), CPU)?;
            let places = keys.flatten_to(1)?.contiguous()?;
            let shape = (self.batch, self.tokens, (), self.channels.head_dim);
            keys = places
                .index_select(&read, 0)?
                .reshape(shape)?
                .transpose(1, 2)?;
        }
        let keys = (keys * f64::from(stored.scale.unwrap_or(1.0)))?;
        let exact = reference::rotate(rotary, &self.table()?, &keys)?;
        let mut bounds = bounds(&exact, self.dtype, stored, false)?;
        if let Some((slots, _)) = &before.slots {
            for bound in &mut bounds {
                *bound = reference::fill_pages(view, slots, bound)?;
            }
        }
        Ok(bounds)
    }

    fn move_keys(&self, rotary: &Rotary, back_end: &BackEnd, tensors: &Tensors) -> Result<()> {
        let view = (tensors.cache.as_ref()).unwrap_or(&tensors.dst.as_ref().unwrap().view);
        let cache = match tensors.slots {
            Some(_) => view.clone(),
            None => self.swap_layout(view)?,
        };
        let job = Job {
            offset: match self.operands[KEYS].target {
                Target::At(_, offset) => Some(offset),
                _ => None,
            },
            slots: tensors.slots.as_ref().map(|(_, slots)| slots),
            scale: self.stored(KEYS).scale,
            in_cache: true,
            ..Job::rotated("the keys", &cache).to(&cache)
        };
        let table = self.table()?.to_device(back_end.device())?;
        back_end.rotate(rotary, &table, [job]).map(drop)
    }

    /// Where the rotated channels of the moved tokens are in the cache's buffer.
    fn moved_elements(&self, tensors: &Tensors) -> Vec<usize> {
        let (channels, view) = (self.channels, &tensors.dst.as_ref().unwrap().view);
        let rotated = channels.start..channels.start + 2 * channels.pairs;
        let token_len = self.operands[KEYS].heads * channels.head_dim;
        let is_moved = |&(i, _): &(usize, usize)| {
            let (slot, slots) = ((i / token_len) as i64, tensors.slots.as_ref());
            rotated.contains(&(i % channels.head_dim))
                && slots.is_none_or(|(slots, _)| slots.contains(&slot))
        };
        let elements = view.strided_index().enumerate();
        elements.filter(is_moved).map(|(_, at)| at).collect()
    }

    fn run_in_cache(&self, is_broadcast: bool) -> Result<()> {
        let mut rotary = self.rotary();
        // Such a rotation would move every token from the offset on, and the cache may have more.
        let has_spare =
            matches!(self.operands[KEYS].target, Target::At(_, offset) if offset % 2 == 1);
        if is_broadcast && !has_spare {
            rotary.window = Window::Broadcast;
        }
        let before = self.tensors(KEYS, CPU)?;
        let (wanted, moved) = (self.moved(&rotary, &before)?, self.moved_elements(&before));
        let mut first_on_cpu = None;
        let dtype = self.stored(KEYS).dtype;
        for back_end in ALL.iter().filter(|x| x.converts(self.dtype, dtype)) {
            let after = self.tensors(KEYS, back_end.device())?;
            self.move_keys(&rotary, back_end, &after)?;
            let [old, new] = [&before, &after].map(|x| x.dst.as_ref().unwrap());
            assert_within(back_end, &new.view, &wanted)?;
            let (mut expected, got) = (bits(&old.buffer)?, bits(&new.buffer)?);
            moved.iter().for_each(|&at| expected[at] = got[at]);
            assert!(got == expected, "{back_end:?} changed another element");
            if matches!(back_end, BackEnd::Cpu(_)) {
                let first = first_on_cpu.get_or_insert(got.clone());
                assert!(*first == got, "{back_end:?} differs from the first level");
            }
        }
        Ok(())
    }
}

prop_compose! {
    fn move_in_cache()(
        mut case in case(),
        target in prop_oneof![
            1 => memory().prop_map(Target::View),
            1 => (memory(), 0..6usize).prop_map(|(memory, offset)| Target::At(memory, offset)),
            4 => pages().prop_map(Target::Pages),
        ],
        scale in prop::option::weighted(0.4, select(&[0.02, 0.125, 0.3, 1.0][..])),
    ) -> Case {
        let keys = &mut case.operands[KEYS];
        (keys.target, keys.copied) = (target, None);
        keys.stored = scale.map(|_| Stored { dtype: DType::F8E4M3, scale });
        if scale.is_some() {
            case.dtype = DType::F32;
        }
        case
    }
}

proptest! {
    #![proptest_config(cases(150))]

    #[test]
    fn moved_keys_agree_with_the_reference(case in move_in_cache(), is_broadcast: bool) {
        case.run_in_cache(is_broadcast).unwrap();
    }
}

#[test]
fn keys_move_in_the_caches_of_vllm() -> Result<()> {
    for (head_dim, heads, tokens) in [(128, 2, 3), (16, 35, MORE_THAN_A_BAND), (1200, 1, 9)] {
        let case = |dtype| {
            let mut case = served(dtype, head_dim, 1, tokens);
            case.operands[KEYS].heads = heads;
            case
        };
        for dtype in DTYPES {
            case(dtype).run_in_cache(false)?;
        }
        with_caches(case(DType::F32), DType::F8E4M3).run_in_cache(true)?;
    }
    Ok(())
}

#[test]
fn a_move_by_no_angle_keeps_every_fp8_value() -> Result<()> {
    let mut case = served(DType::F32, 2, 1, 1);
    case.layout = HeadLayout::TokensFirst;
    let rotary = Rotary {
        cos_scale: 1.0,
        ..case.rotary()
    };
    // Each code is beside its negative, so that a NaN meets only the other NaN.
    let codes = Vec::from_iter((0..128u8).flat_map(|code| [code, code | 0x80]));
    let cache = |device| Tensor::from_raw_buffer(&codes, DType::F8E4M3, &[1, 128, 2], device);
    let wanted = reference::widened(&cache(CPU)?)?;
    for back_end in ALL.iter().filter(|x| x.converts(DType::F32, DType::F8E4M3)) {
        let table = Tensor::new(&[[[[1f32]]], [[[0.0]]]], back_end.device())?;
        for scale in [1.0, 0.3, 1e-6, 7e5] {
            let cache = cache(back_end.device())?;
            let job = Job {
                scale: Some(scale),
                in_cache: true,
                ..Job::rotated("the keys", &cache).to(&cache)
            };
            back_end.rotate(&rotary, &table, [job])?;
            assert_within(back_end, &cache, &[wanted.clone(), wanted.clone()])?;
        }
    }
    Ok(())
}

#[test]
fn a_back_end_that_reads_slots_on_the_host_refuses_bad_ones() -> Result<()> {
    let case = served(DType::F32, 8, 2, 2);
    let (rotary, table) = (case.rotary(), case.table()?);
    let k = noise(&[1, 2, 2, 8], DType::F32, 1)?;
    let cache = noise(&[2, 3, 2, 8], DType::F32, 2)?;
    let before = bits(&cache)?;
    for (slots, rule) in [([1i64, 6], "below 6"), ([4, 4], "slot of its own")] {
        let slots = Tensor::new(&slots, CPU)?;
        for back_end in ALL.iter().filter(|x| x.device().is_cpu()) {
            for (src, in_cache) in [(&k, false), (&cache, true)] {
                let job = Job {
                    slots: Some(&slots),
                    in_cache,
                    ..Job::rotated("k", src).to(&cache)
                };
                let error = back_end.rotate(&rotary, &table, [job]).unwrap_err();
                assert!(error.to_string().contains(rule), "{back_end:?}: {error}");
                assert!(bits(&cache)? == before);
            }
        }
    }
    Ok(())
}
