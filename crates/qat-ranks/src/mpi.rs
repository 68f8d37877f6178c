//! The exchange over MPI. Its own errors, such as a lost rank, end the whole job.

use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::{self, Universe};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

use crate::exchange::Exchange;
use crate::machine::Seat;

/// How long to spin for the other ranks before sleeping. MPI itself would spin throughout, on a
/// core that the backward pass may need.
const SPIN: Duration = Duration::from_micros(50);
const MAX_SLEEP: Duration = Duration::from_millis(2);
/// The most numbers in one reduction. MPI counts in 32 bits.
const MAX_SUMMED: usize = 1 << 28;

struct Mpi {
    /// A communicator of our own, so that a program's other messages cannot mix with ours.
    ranks: ManuallyDrop<SimpleCommunicator>,
    rank: usize,
    size: usize,
    /// The handle that ends MPI when it is dropped. It is `None` if the program has started MPI
    /// itself, and so also ends it.
    universe: Option<Universe>,
}

/// Starts MPI unless the program has, and checks that it finds the `expected` number of ranks.
pub fn connect(expected: usize) -> Result<(Box<dyn Exchange>, Seat)> {
    ensure!(
        !environment::is_finalized(),
        "the program has already ended MPI"
    );
    let universe =
        mpi::initialize_with_threading(Threading::Serialized).map(|(universe, _)| universe);
    ensure!(
        environment::threading_support() >= Threading::Serialized,
        "MPI takes calls from one thread only; start it with Threading::Serialized or above"
    );
    let ranks = ManuallyDrop::new(SimpleCommunicator::world().duplicate());
    let rank = ranks.rank() as usize;
    let size = ranks.size() as usize;
    ensure!(
        size == expected,
        "MPI finds {size}; start them with the mpirun of the MPI that this build links to, or \
         with srun --mpi=pmix"
    );
    let seat = Seat::on(environment::processor_name().unwrap_or_default());
    Ok((
        Box::new(Mpi {
            ranks,
            rank,
            size,
            universe,
        }),
        seat,
    ))
}

impl Mpi {
    /// Waits for all ranks without keeping a core busy, and returns the length that each gave.
    fn gather_lengths(&self, own: u64) -> Vec<u64> {
        let mut lengths = vec![0_u64; self.size];
        let began = Instant::now();
        mpi::request::scope(|scope| {
            let mut request = self
                .ranks
                .immediate_all_gather_into(scope, &own, &mut lengths[..]);
            while let Err(unfinished) = request.test() {
                request = unfinished;
                let waited = began.elapsed();
                if waited < SPIN {
                    std::hint::spin_loop();
                } else {
                    std::thread::sleep((waited / 16).min(MAX_SLEEP));
                }
            }
        });
        lengths
    }
}

impl Exchange for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn gather(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.universe.is_none() && environment::is_finalized() {
            bail!("the program has ended MPI");
        }
        let lengths = self.gather_lengths(own.len() as u64);
        let total: u64 = lengths.iter().sum();
        ensure!(
            i32::try_from(total).is_ok(),
            "the ranks cannot exchange {total} bytes at once"
        );
        let counts: Vec<i32> = lengths.iter().map(|&length| length as i32).collect();
        let mut starts = Vec::new();
        let mut end = 0;
        for count in &counts {
            starts.push(end);
            end += count;
        }
        let mut all = vec![0_u8; total as usize];
        self.ranks.all_gather_varcount_into(
            own,
            &mut PartitionMut::new(&mut all[..], &counts[..], &starts[..]),
        );
        let part =
            |(&start, &count): (&i32, &i32)| all[start as usize..][..count as usize].to_vec();
        Ok(starts.iter().zip(&counts).map(part).collect())
    }

    fn sum(&mut self, own: &[f32], sums: &mut [f32]) -> Result<()> {
        for (own, sums) in own.chunks(MAX_SUMMED).zip(sums.chunks_mut(MAX_SUMMED)) {
            self.ranks
                .all_reduce_into(own, sums, SystemOperation::sum());
        }
        Ok(())
    }
}
