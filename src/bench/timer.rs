//! Repeated measurements, bounded by time.

use std::hint::black_box;
use std::time::Instant;

use serde::Serialize;

use crate::Result;
use crate::backend::TrainingBackend;

/// The minimum duration of one repeat. A faster operation is run several times and averaged, to
/// reduce the effect of scheduling jitter.
const MIN_REPEAT_SECONDS: f64 = 0.005;

/// Summary statistics of the repeats of one measurement, in seconds.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct TimingStatistics {
    /// The median.
    pub median: f64,
    /// The minimum.
    pub min: f64,
    /// The maximum.
    pub max: f64,
    /// The number of repeats completed within the time limit.
    #[serde(rename = "repeats")]
    pub repeat_count: usize,
}

impl TimingStatistics {
    /// Returns `None` if `samples` is empty.
    pub(super) fn from_samples(mut samples: Vec<f64>) -> Option<Self> {
        samples.sort_by(f64::total_cmp);
        let (&min, &max, repeat_count) = (samples.first()?, samples.last()?, samples.len());
        let median = samples[(repeat_count - 1) / 2].midpoint(samples[repeat_count / 2]);
        Some(Self { median, min, max, repeat_count })
    }
}

/// The time limit and the maximum repeat count of one measurement.
#[derive(Debug, Clone, Copy)]
pub(super) struct Timer {
    pub limit_seconds: f64,
    pub max_repeat_count: usize,
}

/// Returns the duration of `operation` in seconds, including device synchronisation.
pub(super) fn time_once<T>(
    backend: &impl TrainingBackend,
    operation: impl FnOnce() -> Result<T>,
) -> Result<f64> {
    let start_time = Instant::now();
    black_box(operation()?);
    backend.wait_for_device()?;
    Ok(start_time.elapsed().as_secs_f64())
}

impl Timer {
    /// Returns a timer with `limit_seconds` divided by `divisor`.
    pub fn divide_limit(self, divisor: usize) -> Self {
        Self { limit_seconds: self.limit_seconds / divisor as f64, ..self }
    }

    /// Calls `measure` at least once and at most `max_repeat_count` times. Stops when another call
    /// of average duration would exceed `limit_seconds`.
    pub fn repeat_measurement(
        self,
        mut measure: impl FnMut() -> Result<f64>,
    ) -> Result<TimingStatistics> {
        self.collect_samples(&mut measure)
    }

    fn collect_samples(self, measure: &mut dyn FnMut() -> Result<f64>) -> Result<TimingStatistics> {
        let (start_time, mut samples) = (Instant::now(), vec![]);
        loop {
            samples.push(measure()?);
            let (completed_count, elapsed_seconds) =
                (samples.len(), start_time.elapsed().as_secs_f64());
            if completed_count >= self.max_repeat_count
                || elapsed_seconds + elapsed_seconds / completed_count as f64 > self.limit_seconds
            {
                return Ok(TimingStatistics::from_samples(samples)
                    .expect("the loop has recorded at least one sample"));
            }
        }
    }

    /// Times `operation`, which the caller has already warmed up.
    pub fn time_operation<T>(
        self,
        backend: &impl TrainingBackend,
        mut operation: impl FnMut() -> Result<T>,
    ) -> Result<TimingStatistics> {
        self.repeat_measurement(|| {
            let (mut total_seconds, mut run_count) = (0.0, 0.0);
            while total_seconds < MIN_REPEAT_SECONDS.min(self.limit_seconds) {
                total_seconds += time_once(backend, &mut operation)?;
                run_count += 1.0;
            }
            Ok(total_seconds / run_count)
        })
    }

    /// Runs `operation` once as a warm-up, and then times it.
    pub fn warm_up_and_time<T>(
        self,
        backend: &impl TrainingBackend,
        mut operation: impl FnMut() -> Result<T>,
    ) -> Result<TimingStatistics> {
        time_once(backend, &mut operation)?;
        self.time_operation(backend, operation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeat_measurement_stops_at_repeat_count_or_time_limit() {
        let measure_statistics = |limit_seconds, max_repeat_count| {
            let mut times = [3.0, 1.0, 8.0, 2.0].into_iter();
            Timer { limit_seconds, max_repeat_count }
                .repeat_measurement(|| Ok(times.next().unwrap()))
                .unwrap()
        };
        assert_eq!(
            measure_statistics(1e6, 4),
            TimingStatistics { median: 2.5, min: 1.0, max: 8.0, repeat_count: 4 }
        );
        assert_eq!(measure_statistics(1e6, 3).median, 3.0);
        assert_eq!(measure_statistics(-1.0, 4).repeat_count, 1);
    }
}
