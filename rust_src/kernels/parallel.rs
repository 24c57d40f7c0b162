//! Cutting work into tiles, and running them on torch's own threads.
//!
//! After each matrix product torch's OpenMP workers spin for a while, and a second pool would have to fight
//! them for the cores. So tiles run on that same pool when the process has one, else on scoped threads.

use crate::kernels::vector::LANES;
use ndarray::{ArrayViewMut, ArrayViewMut2, Axis, RemoveAxis};
use std::collections::VecDeque;
use std::ffi::{c_int, c_uint, c_void};
use std::iter::from_fn;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{LazyLock, Mutex};

/// Below this many elements for each, waking a thread costs more than it saves.
const ELEMENTS_PER_THREAD: usize = 8192;

/// How a (batch, time, channels) problem is divided.
#[derive(Clone, Copy)]
pub struct Tiling {
    batch: usize,
    channels: usize,
    width: usize,
    pub threads: usize,
}

impl Tiling {
    /// Tiles as wide as `widest` allows, since long rows stream best, but enough of them for all threads.
    pub fn new((batch, time, channels): (usize, usize, usize), widest: usize, threads: usize) -> Self {
        let threads = threads.min(batch * time * channels / ELEMENTS_PER_THREAD).max(1);
        let balanced = |cuts: &usize| (batch * cuts).is_multiple_of(threads) || batch * cuts >= 8 * threads;
        let cuts = (channels.div_ceil(widest).max(1)..).find(balanced).expect("the range is endless");
        let width = channels.div_ceil(cuts).next_multiple_of(LANES).max(LANES);
        Self { batch, channels, width, threads }
    }

    /// The sequence and the channels of each tile.
    pub fn tiles(self) -> impl Iterator<Item = (usize, Range<usize>)> + Send {
        let Self { batch, channels, width, .. } = self;
        (0..batch).flat_map(move |sequence| {
            (0..channels).step_by(width).map(move |start| (sequence, start..channels.min(start + width)))
        })
    }

    /// Each tile's part of an output whose first axis is the batch and whose last is the channels.
    pub fn split<T: Send, D: RemoveAxis>(
        self,
        output: ArrayViewMut<'_, T, D>,
    ) -> impl Iterator<Item = ArrayViewMut<'_, T, D::Smaller>> + Send {
        let last = Axis(output.ndim() - 2);
        output.into_outer_iter_mut().flat_map(move |rows| {
            let mut rest = Some(rows);
            from_fn(move || {
                let rows = rest.take().filter(|rows| rows.len_of(last) > 0)?;
                let width = self.width.min(rows.len_of(last));
                let (tile, others) = rows.split_at(last, width);
                rest = Some(others);
                Some(tile)
            })
        })
    }
}

/// `GOMP_parallel` and `omp_get_thread_num`.
type OpenMp = (
    unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    unsafe extern "C" fn() -> c_int,
);

static OPENMP: LazyLock<Option<OpenMp>> = LazyLock::new(|| {
    // SAFETY: these are the signatures in the GNU, LLVM and Intel runtimes, none of which unloads.
    #[cfg(unix)]
    return unsafe {
        let process = libloading::os::unix::Library::this();
        Some((*process.get(b"GOMP_parallel").ok()?, *process.get(b"omp_get_thread_num").ok()?))
    };
    #[cfg(not(unix))]
    None
});

/// Calls `worker`, which must not panic, with the number of each of `threads` threads. This one is number 0.
fn fork(threads: usize, worker: &(dyn Fn(usize) + Sync)) {
    extern "C" fn enter(worker: *mut c_void) {
        // SAFETY: `fork` passes a pointer to its own closure and does not return until every thread has.
        unsafe { (*worker.cast::<&(dyn Fn() + Sync)>())() }
    }
    match *OPENMP {
        // SAFETY: see `enter` and `OPENMP`.
        Some((parallel, number)) => unsafe {
            let numbered: &(dyn Fn() + Sync) = &|| worker(number() as usize);
            parallel(enter, (&raw const numbered).cast_mut().cast(), threads as _, 0)
        },
        None => std::thread::scope(|scope| {
            for number in 1..threads {
                scope.spawn(move || worker(number));
            }
            worker(0);
        }),
    }
}

/// Runs `work` on every task. Each thread starts on the share that torch would give it, whose data is likely
/// in its own cache from the operation before, and then helps the others from the far end of theirs.
pub fn for_each<T: Send>(threads: usize, tasks: impl Iterator<Item = T>, work: impl Fn(T) + Sync) {
    if threads <= 1 {
        return tasks.for_each(work);
    }
    let (mut tasks, failure) = (tasks.collect::<Vec<_>>().into_iter(), Mutex::new(None));
    let size = tasks.len().div_ceil(threads);
    let shares: Vec<_> =
        (0..threads).map(|_| Mutex::new(tasks.by_ref().take(size).collect::<VecDeque<_>>())).collect();
    fork(threads, &|number| {
        let own = from_fn(|| shares[number].lock().ok()?.pop_front());
        let others = shares.iter().flat_map(|share| from_fn(|| share.lock().ok()?.pop_back()));
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| own.chain(others).for_each(&work))) {
            *failure.lock().expect("nothing panics under this lock") = Some(panic);
        }
    });
    if let Ok(Some(panic)) = failure.into_inner() {
        resume_unwind(panic);
    }
}

/// Rows in a task of `for_rows`.
pub const ROWS: usize = 32;

/// Runs `work` on each block of rows of `output`, with their indices and the next of `extras`.
pub fn for_rows<T: Send, E: Send>(
    threads: usize,
    output: ArrayViewMut2<T>,
    extras: impl Iterator<Item = E>,
    work: impl Fn(Range<usize>, ArrayViewMut2<T>, E) + Sync,
) {
    let threads = threads.min(output.len() / ELEMENTS_PER_THREAD).min(output.nrows().div_ceil(ROWS));
    let tasks = output.into_axis_chunks_iter_mut(Axis(0), ROWS).zip(extras).enumerate();
    for_each(threads, tasks, |(block, (rows, extra))| {
        work(block * ROWS..block * ROWS + rows.nrows(), rows, extra)
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use ndarray::Array3;

    #[test]
    fn tiles_cover_each_element_once_in_the_order_of_split() {
        for (shape, threads) in [((3, 700, 37), 2), ((1, 900, 1000), 7), ((5, 1, 1), 4), ((0, 4, 4), 2)] {
            let tiling = Tiling::new(shape, 512, threads);
            let mut seen = Array3::<usize>::zeros(shape);
            let tasks = tiling.tiles().zip(tiling.split(seen.view_mut()));
            for_each(tiling.threads, tasks, |((sequence, channels), mut part)| {
                part.indexed_iter_mut()
                    .for_each(|((_, c), x)| *x += 1 + 1000 * sequence + channels.start + c);
            });
            assert_eq!(seen, Array3::from_shape_fn(shape, |(sequence, _, c)| 1 + 1000 * sequence + c));
        }
    }

    #[test]
    #[should_panic(expected = "task 3")]
    fn a_panic_reaches_the_caller() {
        for_each(2, 0..8, |task| assert!(task != 3, "task 3"));
    }
}
