//! The processes of one job.

use std::fmt;

use qat_base::ErrorKind;
use qat_ranks::Group;

use crate::error::{Result, public};

/// The processes that `mpirun` or `srun` has started with this one, or this one alone.
///
/// [`Trainer`](crate::Trainer), [`finetune`](crate::finetune) and [`benchmark`](crate::benchmark)
/// find them by themselves, and every rank must call those. A program needs this only to do
/// something on one rank, such as printing.
///
/// MPI starts with the first `Ranks`, or [`Device`](crate::Device) that is not
/// [alone](crate::DeviceOptions::alone), and ends with the process. A program that uses MPI itself
/// must start it before that, with the thread level `Serialized` or above.
///
/// ```
/// # let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../artifacts/mnist/t10k-images-idx3-ubyte.gz");
/// let ranks = qat::Ranks::join()?;
/// let digits = ranks.together(|| qat::Dataset::open(path))?;
/// if ranks.index() == 0 {
///     println!("each of {} ranks has opened {digits:?}", ranks.count());
/// }
/// # Ok::<(), qat::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Ranks(&'static Group);

impl Ranks {
    /// Finds the other processes. Among several, it is an error without the feature `mpi`.
    /// `QAT_ALONE=1` makes each work by itself.
    pub fn join() -> Result<Self> {
        public(ErrorKind::Ranks, || Group::world().map(Self))
    }

    /// Returns this process's number, from 0.
    pub fn index(self) -> usize {
        self.0.rank()
    }

    /// Returns how many ranks there are.
    pub fn count(self) -> usize {
        self.0.size()
    }

    /// Does some work on every rank, and returns once all have done it. Every rank must call it.
    ///
    /// If the work failed on one, it fails on all with the same message, and the kind
    /// [`ErrorKind::Ranks`].
    pub fn together<T, E: fmt::Display>(
        self,
        work: impl FnOnce() -> std::result::Result<T, E>,
    ) -> Result<T> {
        let as_message = |error: E| anyhow::anyhow!("{error}");
        public(ErrorKind::Ranks, || {
            self.0.together(|| work().map_err(as_message))
        })
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ranks({} of {})", self.index(), self.count())
    }
}
