//! Times the sum kernels beside `memcpy`, inside the cache and beyond it.
//!
//! ```sh
//! cargo xtask bench kernels
//! ```
//!
//! Throughput counts the bytes read and written: three arrays for a sum, and two for a copy. The
//! kernels are private, so this is built into the library's own test program, and only on request.

use std::hint::black_box;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};
use half::{bf16, f16};
use ringspan_element::Form::Plain;
use ringspan_element::{Op, Reduction};

use super::kernel::{Kernels, Table};
use super::{Cpu, CpuProfile};
use crate::call::{Element, Number};
use crate::engine::{Backend, Work};

type Group<'a> = criterion::BenchmarkGroup<'a, criterion::measurement::WallTime>;

fn sum<T: Number + PartialEq>(group: &mut Group<'_>, bytes: usize, [one, two, three]: [T; 3]) {
    let (dtype, len) = (Element::of::<T>().dtype.expect("a number"), bytes / size_of::<T>());
    let reduction = Reduction::new(dtype, Op::Sum, 2, false).expect("numbers have sums");
    let (a, b, mut into) = (vec![one; len], vec![two; len], vec![one; len]);
    let kernels = Kernels::new(Table::best(), &reduction);
    let store = CpuProfile::of_host(1, 1).store(3 * bytes as u64);
    let mut apply = || {
        let (from, with) = ((a.as_ptr().cast(), Plain), (b.as_ptr().cast(), Plain));
        // SAFETY: the three arrays are apart, and have `len` elements.
        unsafe { kernels.apply((into.as_mut_ptr().cast(), Plain), from, Some(with), len, store) };
    };
    apply();
    group.throughput(Throughput::Bytes(3 * bytes as u64));
    group.bench_function(format!("sum {}", dtype.name()), |bencher| bencher.iter(&mut apply));
    assert!(into.iter().all(|sum| *sum == three));
}

/// A sum in place through the backend, in the chunks in which a link would bring one operand.
fn sum_on_threads(group: &mut Group<'_>, bytes: usize, threads: usize) {
    const CHUNK_BYTES: usize = 128 << 10;
    let dtype = Element::of::<f32>().dtype.expect("a number");
    let (from, mut into) = (vec![1f32; bytes / 4], vec![1f32; bytes / 4]);
    let mut cpu = Cpu::new(CpuProfile::of_host(1, 1)).with_threads(threads);
    cpu.suit_call(2 * bytes as u64);
    let mut apply = || {
        for (from, into) in from.chunks(CHUNK_BYTES / 4).zip(into.chunks_mut(CHUNK_BYTES / 4)) {
            let (to, elems) = (into.as_mut_ptr().cast::<u8>(), from.len() as u64);
            let (reduction, with) =
                (Reduction::new(dtype, Op::Sum, 2, false), Some((to.cast_const(), Plain)));
            let copy = Work::copy(to, from.as_ptr().cast(), 4 * elems);
            // SAFETY: both chunks have that many elements.
            unsafe { cpu.run(&Work { elems, reduction, with, ..copy }).unwrap() };
        }
    };
    apply();
    group.throughput(Throughput::Bytes(3 * bytes as u64));
    group.bench_function(format!("sum in place, {threads} threads"), |it| it.iter(&mut apply));
    assert!(into[0] > 1.0 && into.iter().all(|sum| *sum == into[0]));
}

#[test]
fn kernels() {
    let mut criterion = Criterion::default();
    for (name, bytes) in [("32 KiB", 32 << 10), ("256 MiB", 256 << 20)] {
        let group = &mut criterion.benchmark_group(name);
        group.sampling_mode(SamplingMode::Flat).sample_size(15);
        group
            .warm_up_time(Duration::from_millis(300))
            .measurement_time(Duration::from_millis(1500));
        let (from, mut into) = (vec![1u8; bytes], vec![2u8; bytes]);
        group.throughput(Throughput::Bytes(2 * bytes as u64));
        group.bench_function("memcpy", |bencher| {
            bencher.iter(|| black_box(&mut into).copy_from_slice(&from))
        });
        sum(group, bytes, [1.0f32, 2.0, 3.0]);
        sum(group, bytes, [1.0, 2.0, 3.0].map(bf16::from_f32));
        sum(group, bytes, [1.0, 2.0, 3.0].map(f16::from_f32));
        sum(group, bytes, [1.0f64, 2.0, 3.0]);
        sum(group, bytes, [1i32, 2, 3]);
        [1, 2].into_iter().for_each(|threads| sum_on_threads(group, bytes, threads));
    }
}
