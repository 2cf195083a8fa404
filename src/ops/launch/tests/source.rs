//! Holds what the kernels' source declares to what Rust sends.

use std::mem::offset_of;

use crate::ops::launch::arguments::{Conversion, Norm, OperandArgs, Pages, Strides, WeightKind};
use crate::ops::launch::{HEADERS, Launch, TableLaunch};
use crate::ops::table::IdKind;

/// The size of a type in the headers, and the offset of each of its fields. C would add padding
/// only before a misaligned field or at a ragged end, and this asserts that there is neither.
fn c_layout(name: &str, index_bytes: usize) -> (usize, Vec<(&'static str, usize)>) {
    match name {
        "u64" | "i64" | "f64" => return (8, Vec::new()),
        "u32" => return (4, Vec::new()),
        "Index" => return (index_bytes, Vec::new()),
        _ => {}
    }
    let opening = format!("struct {} {{", name.trim_end_matches("<Index>"));
    let (_, rest) = HEADERS.split_once(&opening).expect(&opening);
    let (body, _) = rest.split_once("};").unwrap();
    let (mut size, mut alignment, mut fields) = (0usize, 1, Vec::new());
    for (kind, names) in body
        .split(';')
        .filter_map(|line| line.trim().split_once(' '))
    {
        let (element, _) = c_layout(kind, index_bytes);
        let needs = if element.is_multiple_of(8) { 8 } else { 4 };
        alignment = alignment.max(needs);
        for declared in names.split(", ") {
            let (field, count) = declared.split_once('[').unwrap_or((declared, "1]"));
            assert!(size.is_multiple_of(needs), "{name}.{field} is misaligned");
            fields.push((field, size));
            size += element * count.trim_end_matches(']').parse::<usize>().unwrap();
        }
    }
    assert!(size.is_multiple_of(alignment), "{name} has padding");
    (size, fields)
}

fn assert_same_layouts<I>() {
    macro_rules! assert_same_layout {
        ($name:ident as $type:ty: $($field:ident)*) => {
            let rust = vec![$((stringify!($field), offset_of!($type, $field))),*];
            assert_eq!(c_layout(stringify!($name), size_of::<I>()), (size_of::<$type>(), rust));
        };
    }
    assert_same_layout!(Strides as Strides<I>: offset batch head token channel);
    assert_same_layout!(Norm as Norm<I>: epsilon inverse_dim weight_bias kind offset stride
        head_packs);
    assert_same_layout!(Pages as Pages<I>: kind offset batch_stride token_stride capacity
        block_size);
    assert_same_layout!(OperandArgs as OperandArgs<I>: dst_scale in_cache first_team heads head_step
        piece_bits team_heads lane_bits lanes rotating_lanes passing_packs src dst scatters run
        run_stride conversion norm pages);
    assert_same_layout!(Launch as Launch<I>: cos_scale sin_scale batch teams tokens start span
        table_is_narrow cos_offset sin_offset table_batch_stride table_token_stride operands);
    assert_same_layout!(TableLaunch as TableLaunch: batch tokens pairs first_row end_row
        first_token end_token first_pair pair_count start step id_kind id_offset axis_stride
        batch_stride token_stride scale scale_bits radians fine coarse axes);
}

#[test]
fn structs_have_one_layout_in_rust_cuda_and_metal() {
    assert_same_layouts::<u32>();
    assert_same_layouts::<u64>();
}

#[test]
fn kinds_have_one_numbering() {
    for (name, number) in [
        ("ID_ABSENT", IdKind::Absent as u64),
        ("ID_U32", IdKind::U32 as u64),
        ("ID_I32", IdKind::I32 as u64),
        ("ID_I64", IdKind::I64 as u64),
        ("ID_F32", IdKind::F32 as u64),
        ("TO_SAME", Conversion::Same as u64),
        ("TO_F32", Conversion::F32 as u64),
        ("TO_BF16", Conversion::BF16 as u64),
        ("TO_F16", Conversion::F16 as u64),
        ("TO_F64", Conversion::F64 as u64),
        ("TO_F8E4M3", Conversion::F8E4M3 as u64),
        ("WEIGHT_STORED", WeightKind::Stored as u64),
        ("WEIGHT_F32", WeightKind::F32 as u64),
    ] {
        assert!(HEADERS.contains(&format!("{name} = {number}")), "{name}");
    }
}

/// The mock of Metal passes arguments by their order, and so cannot see a wrong number.
#[test]
fn metal_numbers_its_buffers_in_order() {
    let source = include_str!("../../../../kernels/rope.metal");
    let number = |after: &str| after.split_once(')').unwrap().0.parse().unwrap();
    let numbers: Vec<usize> = source.split("[[buffer(").skip(1).map(number).collect();
    let (rotation, launches, table) = (1..15, [0, 0], 0..3);
    assert_eq!(
        numbers,
        Vec::from_iter(rotation.chain(launches).chain(table))
    );
}
