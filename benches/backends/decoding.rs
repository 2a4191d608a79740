//! Each decoding mode, on one CPU thread. Throughput is in tokens.

use std::cell::LazyCell;

use chaincrf::backend::Cpu;
use chaincrf::decode::{Decoder, Request, Scratch};

use crate::problem_size::list_typical_sizes;
use crate::runner::BenchmarkRunner;

pub fn run_suite(runner: &mut BenchmarkRunner<'_, Cpu>) {
    let default_request = Request::default();
    let requests = [
        ("best-1", default_request),
        ("best-10", Request { paths: 10, ..default_request }),
        ("best-100", Request { paths: 100, ..default_request }),
        ("marginals", Request { marginals: true, ..default_request }),
    ];
    for size in list_typical_sizes(runner.scale) {
        let workload = LazyCell::new(|| size.generate_workload());
        for (group_name, request) in requests {
            runner.run_benchmark(group_name, size, size.get_throughput(1), |cpu| {
                let decoder =
                    Decoder::with_cpu(*cpu, &workload.layout, &workload.weights[..], None)?;
                let (sequences, mut scratch) = (&workload.sequences, Scratch::default());
                Ok(move || {
                    let lattices = decoder.bind_sequences(sequences)?;
                    let compute_best_score = |index| {
                        Ok(lattices.decode(index, &request, &mut scratch)?.get_best_path().score)
                    };
                    (0..sequences.len()).map(compute_best_score).sum::<chaincrf::Result<f64>>()
                })
            });
        }
    }
}
