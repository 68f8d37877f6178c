//! The exchange over MPI. Its own errors, such as a lost rank, end the whole job.

use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use mpi::Threading;
use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::{self, Universe};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

use crate::Exchange;
use crate::machine::Seat;

/// MPI spins while it waits, on a core that the backward pass may need. After this time, we sleep instead.
const SPIN: Duration = Duration::from_micros(50);
const LONGEST_SLEEP: Duration = Duration::from_millis(2);
/// MPI counts in 32 bits.
const MOST_SUMMED: usize = 1 << 28;

struct Mpi {
    /// Our own, so that a program's other messages cannot mix with ours.
    ranks: ManuallyDrop<SimpleCommunicator>,
    place: (usize, usize),
    /// `None` if the program has started MPI itself, and so also ends it.
    universe: Option<Universe>,
}

pub fn connect(expected: usize) -> Result<(Box<dyn Exchange>, Seat)> {
    ensure!(!environment::is_finalized(), "the program has already ended MPI");
    let universe = mpi::initialize_with_threading(Threading::Serialized).map(|(universe, _)| universe);
    ensure!(
        environment::threading_support() >= Threading::Serialized,
        "MPI takes calls from one thread only; start it with Threading::Serialized or above"
    );
    let ranks = ManuallyDrop::new(SimpleCommunicator::world().duplicate());
    let place = (ranks.rank() as usize, ranks.size() as usize);
    ensure!(
        place.1 == expected,
        "MPI finds {}; start them with the mpirun of the MPI that this build links to, or with srun --mpi=pmix",
        place.1
    );
    let seat = Seat::on(environment::processor_name().unwrap_or_default());
    Ok((Box::new(Mpi { ranks, place, universe }), seat))
}

impl Exchange for Mpi {
    fn place(&self) -> (usize, usize) {
        self.place
    }

    fn gather(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        if self.universe.is_none() && environment::is_finalized() {
            bail!("the program has ended MPI");
        }
        let (length, mut lengths, began) = (own.len() as u64, vec![0_u64; self.place.1], Instant::now());
        mpi::request::scope(|scope| {
            let mut request = self.ranks.immediate_all_gather_into(scope, &length, &mut lengths[..]);
            while let Err(unfinished) = request.test() {
                request = unfinished;
                match began.elapsed() {
                    waited if waited < SPIN => std::hint::spin_loop(),
                    waited => std::thread::sleep((waited / 16).min(LONGEST_SLEEP)),
                }
            }
        });
        let total: u64 = lengths.iter().sum();
        i32::try_from(total).ok().with_context(|| format!("the ranks cannot exchange {total} bytes at once"))?;
        let counts: Vec<i32> = lengths.iter().map(|&length| length as i32).collect();
        let starts: Vec<i32> = counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect();
        let mut all = vec![0_u8; total as usize];
        self.ranks.all_gather_varcount_into(own, &mut PartitionMut::new(&mut all[..], &counts[..], &starts[..]));
        Ok(starts.iter().zip(&counts).map(|(&start, &count)| all[start as usize..][..count as usize].into()).collect())
    }

    fn sum(&mut self, own: &[f32], sums: &mut [f32]) -> Result<()> {
        for (own, sums) in own.chunks(MOST_SUMMED).zip(sums.chunks_mut(MOST_SUMMED)) {
            self.ranks.all_reduce_into(own, sums, SystemOperation::sum());
        }
        Ok(())
    }
}
