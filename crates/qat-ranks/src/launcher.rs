//! What a launcher tells a process about its job, before MPI has started.

use std::fmt;

/// The environment variable that makes each process work alone, as in a sweep over settings, if it
/// is set to anything but 0.
pub const ALONE: &str = "QAT_ALONE";

/// A job of several processes, as the environment describes it.
#[derive(Debug, PartialEq)]
pub struct Launch {
    /// The environment variable that tells their number.
    variable: &'static str,
    /// The number of processes.
    pub ranks: usize,
}

impl Launch {
    /// Returns the job of this process, unless it is the only one.
    pub fn of_this_process() -> Option<Self> {
        Self::read(|name| std::env::var(name).ok())
    }

    fn read(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        if variable(ALONE).is_some_and(|value| !["", "0"].contains(&value.as_str())) {
            return None;
        }
        // A batch script sees SLURM_NTASKS too, but only srun starts a step. Under mpirun, Slurm
        // counts its daemons.
        let mut names = vec!["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];
        if variable("SLURM_STEP_ID").is_some() {
            names.push("SLURM_NTASKS");
        }
        for name in names {
            if let Some(ranks) = variable(name).and_then(|value| value.parse().ok()) {
                return (ranks > 1).then_some(Self {
                    variable: name,
                    ranks,
                });
            }
        }
        None
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "this process is one of {} ranks, as {} says",
            self.ranks, self.variable
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(environment: &str) -> Option<usize> {
        let value = |name: &str| {
            environment
                .split(' ')
                .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
        };
        Launch::read(|name| value(name).map(str::to_owned)).map(|launch| launch.ranks)
    }

    #[test]
    fn the_innermost_launcher_counts() {
        assert_eq!(
            ranks("OMPI_COMM_WORLD_SIZE=8 SLURM_STEP_NUM_TASKS=2"),
            Some(8)
        );
        assert_eq!(ranks("OMPI_COMM_WORLD_SIZE=1 SLURM_STEP_NUM_TASKS=2"), None);
        assert_eq!(ranks("PMI_SIZE=3"), Some(3));
        assert_eq!(ranks("SLURM_STEP_ID=0 SLURM_NTASKS=4"), Some(4));
        assert_eq!(
            ranks("SLURM_STEP_ID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1"),
            None
        );
    }

    #[test]
    fn a_batch_script_and_a_sweep_are_alone() {
        assert_eq!(ranks("SLURM_NTASKS=4 SLURM_PROCID=0"), None);
        assert_eq!(ranks("PMI_SIZE=3 QAT_ALONE=1"), None);
        assert_eq!(ranks("PMI_SIZE=3 QAT_ALONE=0"), Some(3));
    }
}
