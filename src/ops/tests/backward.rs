//! The backward pass on every CPU level and in tensor ops, against a reference in scalar loops.
//!
//! The reference is in turn held to finite differences of its forward pass.

use candle_core::{DType, Device, Result, Tensor, Var};
use proptest::prelude::*;
use proptest::sample::select;

use super::cases;
use super::samples::{DTYPES, Memory, bits, channels, memory, noise, values};
use crate::HeadLayout;
use crate::ops::autograd::{Gradients, Saved};
use crate::ops::cpu::Level;
use crate::ops::{self, Channels, Job, Norm, Rotary, Table, Window, reference, table_dtype};

const CPU: &Device = &Device::Cpu;
const EPS: f64 = 1e-3;
const SCALES: [f64; 2] = [1.1, -0.9];

#[derive(Clone, Debug)]
struct Case {
    dtype: DType,
    channels: Channels,
    layout: HeadLayout,
    /// The batch size, the heads and the tokens.
    sizes: [usize; 3],
    is_flat: bool,
    rotates: bool,
    /// Of the source and of the result's gradient.
    memory: [Memory; 2],
    weight: Option<Weight>,
    angles: Angles,
    /// The source, the weight and the table.
    is_tracked: [bool; 3],
}

#[derive(Clone, Copy, Debug)]
struct Weight {
    is_f32: bool,
    adds_one: bool,
    across_heads: bool,
}

#[derive(Clone, Copy, Debug)]
struct Angles {
    /// By all rows of the batch.
    are_shared: bool,
    are_apart: bool,
    /// The row of the first token. With none, every token reads row 0.
    first: Option<usize>,
}

prop_compose! {
    fn case()(
        dtype in select(&DTYPES[..]),
        channels in channels(),
        layout in select(&[HeadLayout::HeadsFirst, HeadLayout::TokensFirst][..]),
        sizes in (1..3usize, 1..4usize, prop_oneof![4 => 1..4usize, 1 => 9..20usize]),
        (is_flat, rotates) in (prop::bool::weighted(0.3), prop::bool::weighted(0.85)),
        memory in [memory(), memory()],
        weight in prop::option::weighted(0.7, any::<[bool; 3]>()),
        (are_shared, are_apart, first) in
            (any::<bool>(), any::<bool>(), prop::option::weighted(0.9, 0..3usize)),
        is_tracked in [prop::bool::weighted(0.8), prop::bool::weighted(0.8), prop::bool::weighted(0.7)],
    ) -> Case {
        let weight = weight.map(|[is_f32, adds_one, across_heads]| Weight { is_f32, adds_one, across_heads });
        // With a norm the two tables are joined first, which drops the rows that no token reads.
        let angles = Angles { are_shared, are_apart: are_apart && weight.is_none(), first };
        let sizes = sizes.into();
        Case { dtype, channels, layout, sizes, is_flat, rotates, memory, weight, angles, is_tracked }
    }
}

/// The source as `[batch, tokens, heads, head_dim]`, the weight and the table; or their gradients.
type Values = [Vec<f64>; 3];

/// A case's tensors, in the shapes that the op takes.
struct Tensors {
    src: Tensor,
    norm: Option<Norm>,
    table: Tensor,
    gradient: Tensor,
}

impl Case {
    fn rotary(&self) -> Rotary {
        let count = self.sizes[2];
        Rotary {
            channels: self.channels,
            layout: self.layout,
            window: (self.angles.first)
                .map_or(Window::Broadcast, |first| Window::Tokens { first, count }),
            cos_scale: SCALES[0],
            sin_scale: SCALES[1],
        }
    }

    fn table_dims(&self) -> [usize; 4] {
        let [batch, _, tokens] = self.sizes;
        let batch = if self.angles.are_shared { 1 } else { batch };
        [2, batch, tokens + 3, self.channels.pairs]
    }

    /// How many channels share a norm.
    fn norm_width(&self) -> usize {
        let across_heads = self.weight.is_some_and(|weight| weight.across_heads);
        self.channels.head_dim * if across_heads { self.sizes[1] } else { 1 }
    }

    fn tensors(&self) -> Result<Tensors> {
        let ([batch, heads, tokens], head_dim) = (self.sizes, self.channels.head_dim);
        // Tracked as a view of its whole buffer, so that it keeps its strides.
        let place = |memory: &Memory, dims: [usize; 4], seed, is_tracked: bool| {
            let buffer = maybe_var(
                memory.place(&dims, self.dtype, seed, CPU)?.buffer,
                is_tracked,
            )?;
            let mut view = buffer.permute(
                [0, 1, 2, 3].map(|d| memory.order.iter().position(|&o| o == d).unwrap()),
            )?;
            for (d, &margin) in memory.margins.iter().enumerate() {
                view = view.narrow(d, margin, dims[d])?;
            }
            Result::Ok(view)
        };
        let in_layout = |x: Tensor| match self.layout {
            HeadLayout::HeadsFirst => Ok(x),
            HeadLayout::TokensFirst => x.transpose(1, 2),
        };
        let (split, flat) = (
            [batch, heads, tokens, head_dim],
            [batch, 1, tokens, heads * head_dim],
        );
        let src = match self.is_flat {
            true => place(&self.memory[0], flat, 1, self.is_tracked[0])?.squeeze(1)?,
            false => in_layout(place(&self.memory[0], split, 1, self.is_tracked[0])?)?,
        };
        let norm = |weight: Weight| -> Result<Norm> {
            let dtype = if weight.is_f32 {
                DType::F32
            } else {
                self.dtype
            };
            let columns = maybe_var(
                noise(&[self.norm_width(), 2], dtype, 2)?,
                self.is_tracked[1],
            )?;
            Ok(Norm {
                weight: columns.narrow(1, 1, 1)?.squeeze(1)?,
                eps: EPS,
                adds_one: weight.adds_one,
                across_heads: weight.across_heads,
            })
        };
        let table = noise(&self.table_dims(), table_dtype(self.dtype), 3)?;
        Ok(Tensors {
            src,
            norm: self.weight.map(norm).transpose()?,
            table: maybe_var(table, self.is_tracked[2])?,
            gradient: in_layout(place(&self.memory[1], split, 4, false)?)?,
        })
    }

    /// `x` has the shape of the source or of the result.
    fn tokens_first(&self, x: &Tensor) -> Result<Vec<f64>> {
        match (self.layout, x.rank()) {
            (HeadLayout::HeadsFirst, 4) => values(&x.transpose(1, 2)?),
            _ => values(x),
        }
    }

    fn values(&self, tensors: &Tensors) -> Result<Values> {
        let weight = tensors.norm.as_ref().map(|norm| values(&norm.weight));
        let weight = weight.transpose()?.unwrap_or_default();
        Ok([
            self.tokens_first(&tensors.src)?,
            weight,
            values(&tensors.table)?,
        ])
    }

    /// For each pair that rotates: its two channels in the source, and its cosine and sine in the table.
    fn pairs(&self) -> Vec<[usize; 4]> {
        let ([batch, heads, tokens], channels) = (self.sizes, self.channels);
        let [_, table_batch, rows, pairs] = self.table_dims();
        let mut all = Vec::new();
        for head in (0..batch * tokens * heads).filter(|_| self.rotates) {
            let (sequence, token) = (head / heads / tokens, head / heads % tokens);
            let row = sequence % table_batch * rows + self.angles.first.map_or(0, |x| x + token);
            for pair in 0..pairs {
                let in_head = channels.start + 2 * pair - pair % channels.block_pairs;
                let (a, cos) = (head * channels.head_dim + in_head, row * pairs + pair);
                all.push([
                    a,
                    a + channels.block_pairs,
                    cos,
                    cos + table_batch * rows * pairs,
                ]);
            }
        }
        all
    }

    /// The normed source, and the root mean square of each norm.
    fn normed(&self, [x, weight, _]: &Values) -> (Vec<f64>, Vec<f64>) {
        let Some(Weight { adds_one, .. }) = self.weight else {
            return (x.clone(), Vec::new());
        };
        let width = weight.len();
        let rms = |x: &[f64]| (x.iter().map(|x| x * x).sum::<f64>() / width as f64 + EPS).sqrt();
        let rms: Vec<_> = x.chunks(width).map(rms).collect();
        let normed = |i: usize| x[i] / rms[i / width] * (weight[i % width] + f64::from(adds_one));
        ((0..x.len()).map(normed).collect(), rms)
    }

    fn forward(&self, inputs: &Values) -> Vec<f64> {
        let (mut y, table) = (self.normed(inputs).0, &inputs[2]);
        for [a, b, cos, sin] in self.pairs() {
            let (cos, sin) = (table[cos] * SCALES[0], table[sin] * SCALES[1]);
            (y[a], y[b]) = (y[a] * cos - y[b] * sin, y[b] * cos + y[a] * sin);
        }
        y
    }

    fn backward(&self, inputs @ [x, weight, table]: &Values, g: &[f64]) -> Values {
        let (normed, rms) = self.normed(inputs);
        let (mut of_x, mut of_table) = (g.to_vec(), vec![0.0; table.len()]);
        for [a, b, cos, sin] in self.pairs() {
            of_table[cos] += (g[a] * normed[a] + g[b] * normed[b]) * SCALES[0];
            of_table[sin] += (g[b] * normed[a] - g[a] * normed[b]) * SCALES[1];
            let (cos, sin) = (table[cos] * SCALES[0], table[sin] * SCALES[1]);
            (of_x[a], of_x[b]) = (g[a] * cos + g[b] * sin, g[b] * cos - g[a] * sin);
        }
        let (width, mut of_weight) = (weight.len(), vec![0.0; weight.len()]);
        let offset = f64::from(self.weight.is_some_and(|weight| weight.adds_one));
        for (norm, rms) in rms.into_iter().enumerate() {
            let channels = norm * width..(norm + 1) * width;
            let along = channels.clone().map(|i| of_x[i] * normed[i]).sum::<f64>() / width as f64;
            for i in channels {
                of_weight[i % width] += of_x[i] * x[i] / rms;
                of_x[i] = (of_x[i] * (weight[i % width] + offset) - x[i] / rms * along) / rms;
            }
        }
        [of_x, of_weight, of_table]
    }

    /// Gives `run` the arguments of the forward pass.
    fn with_job<T>(&self, tensors: &Tensors, run: impl Fn(Job, Table) -> Result<T>) -> Result<T> {
        let job = Job {
            heads: self.is_flat.then_some(self.sizes[1]),
            norm: tensors.norm.as_ref(),
            rotates: self.rotates,
            ..Job::rotated("x", &tensors.src)
        };
        let (cos, sin) = (&tensors.table.get(0)?, &tensors.table.get(1)?);
        match self.angles.are_apart {
            true => run(job, Table::Apart { cos, sin }),
            false => run(job, Table::Joined(&tensors.table)),
        }
    }

    fn saved(&self, tensors: &Tensors) -> Result<Saved> {
        self.with_job(tensors, |job, table| {
            Saved::new(&job, &self.rotary(), table)
        })
    }

    /// Checks that just the tracked tensors have gradients, and that each is rounded once.
    fn assert_near(&self, tensors: &Tensors, got: &Gradients, wanted: &Values) -> Result<()> {
        let weight = tensors.norm.as_ref().map(|norm| &norm.weight);
        let of = [
            Some(&tensors.src),
            weight,
            Some(&tensors.table).filter(|_| self.rotates),
        ];
        let [batch, heads, tokens] = self.sizes;
        let sum = (batch * heads * tokens) as f64;
        for (i, got) in [&got.src, &got.weight, &got.table].into_iter().enumerate() {
            let describe = |x: &Tensor| (x.dims().to_vec(), x.dtype());
            assert_eq!(
                got.as_ref().map(describe),
                of[i].filter(|x| x.track_op()).map(describe)
            );
            let Some(got) = got else { continue };
            // The error of the arithmetic grows with the values, and with the terms of a sum.
            let largest = wanted[i].iter().fold(1.0, |most: f64, x| most.max(x.abs()));
            let unit = if self.dtype == DType::F64 {
                1e-14
            } else {
                2e-6
            };
            let error = unit * largest.max(if i == 0 { 0.0 } else { sum.sqrt() });
            let round = |x| reference::stored(x, self.dtype, got.dtype(), None);
            let found = if i == 0 {
                self.tokens_first(got)?
            } else {
                values(got)?
            };
            for (at, (found, wanted)) in std::iter::zip(found, &wanted[i]).enumerate() {
                assert!(
                    (round(wanted - error)..=round(wanted + error)).contains(&found),
                    "gradient {i} differs from the reference at {at}: {found} for {wanted}"
                );
            }
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        let tensors = self.tensors()?;
        let g = &tensors.gradient;
        let wanted = self.backward(&self.values(&tensors)?, &self.tokens_first(g)?);
        let saved = self.saved(&tensors)?;
        self.assert_near(&tensors, &saved.in_tensor_ops(g)?, &wanted)?;
        let mut first = None;
        for (name, level) in Level::available() {
            let got = saved.fused(level, g)?;
            self.assert_near(&tensors, &got, &wanted)?;
            let got = all_bits(&got)?;
            assert!(
                *first.get_or_insert(got.clone()) == got,
                "{name} differs from the first level"
            );
        }
        Ok(())
    }

    /// The slope of the op's own forward pass along a random direction, for each argument.
    fn check_finite_differences(&self) -> Result<()> {
        let tensors = self.tensors()?;
        let (inputs, g) = (
            self.values(&tensors)?,
            self.tokens_first(&tensors.gradient)?,
        );
        let dot = |a: &[f64], b: &[f64]| std::iter::zip(a, b).map(|(a, b)| a * b).sum::<f64>();
        let [y] = self.with_job(&tensors, |job, table| {
            ops::rotate(&self.rotary(), table, [job])
        })?;
        for (got, wanted) in std::iter::zip(self.tokens_first(&y)?, self.forward(&inputs)) {
            assert!(
                (got - wanted).abs() < 1e-13,
                "the forward pass gives {got} for {wanted}"
            );
        }
        for (i, gradient) in self.backward(&inputs, &g).into_iter().enumerate() {
            let direction = values(&noise(&[gradient.len()], DType::F64, 5)?)?;
            let loss = |step: f64| {
                let mut moved = inputs.clone();
                std::iter::zip(&mut moved[i], &direction).for_each(|(x, by)| *x += step * by);
                dot(&self.forward(&moved), &g)
            };
            let (got, slope) = (
                dot(&gradient, &direction),
                (loss(1e-6) - loss(-1e-6)) / 2e-6,
            );
            assert!(
                (got - slope).abs() < 1e-6,
                "gradient {i} gives {got} for {slope}"
            );
        }
        Ok(())
    }
}

fn maybe_var(x: Tensor, is_tracked: bool) -> Result<Tensor> {
    match is_tracked {
        true => Var::from_tensor(&x).map(Var::into_inner),
        false => Ok(x),
    }
}

fn all_bits(gradients: &Gradients) -> Result<Vec<Vec<u64>>> {
    let Gradients { src, weight, table } = gradients;
    [src, weight, table]
        .into_iter()
        .flatten()
        .map(bits)
        .collect()
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn gradients_agree_with_the_reference(case in case()) {
        case.check().unwrap();
    }

    #[test]
    fn the_reference_agrees_with_finite_differences(case in case()) {
        Case { dtype: DType::F64, ..case }.check_finite_differences().unwrap();
    }
}

#[test]
#[cfg_attr(target_family = "wasm", ignore = "needs threads")]
fn sums_do_not_depend_on_the_number_of_threads() -> Result<()> {
    let memory = Memory {
        order: vec![0, 2, 1, 3],
        margins: vec![0; 4],
    };
    for (across_heads, are_shared) in [(false, true), (true, false)] {
        let case = Case {
            dtype: DType::F32,
            channels: Channels {
                head_dim: 128,
                start: 0,
                pairs: 64,
                block_pairs: 64,
            },
            layout: HeadLayout::HeadsFirst,
            // Enough for threads, in pieces that end inside a row of the batch.
            sizes: [3, 4, 173],
            is_flat: false,
            rotates: true,
            memory: [memory.clone(), memory.clone()],
            weight: Some(Weight {
                is_f32: true,
                adds_one: false,
                across_heads,
            }),
            angles: Angles {
                are_shared,
                are_apart: false,
                first: Some(1),
            },
            is_tracked: [true; 3],
        };
        let tensors = case.tensors()?;
        let (saved, g) = (case.saved(&tensors)?, &tensors.gradient);
        assert!(2 * 4 * g.elem_count() >= ops::cpu::PARALLEL_BYTES);
        let on = |threads| {
            let pool = rayon_core::ThreadPoolBuilder::new()
                .num_threads(threads)
                .build();
            pool.unwrap().install(|| saved.fused(Level::best()?, g))
        };
        let alone = on(1)?;
        let wanted = case.backward(&case.values(&tensors)?, &case.tokens_first(g)?);
        case.assert_near(&tensors, &alone, &wanted)?;
        for threads in [2, 5] {
            assert!(all_bits(&on(threads)?)? == all_bits(&alone)?);
        }
    }
    Ok(())
}
