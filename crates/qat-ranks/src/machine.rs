//! Which ranks share a machine, and its cores.

use serde::{Deserialize, Serialize};

/// Where a rank runs.
#[derive(Serialize, Deserialize)]
pub struct Seat {
    /// The name of its machine.
    pub host: String,
    /// The cores that the launcher has bound it to, as the system lists them. Empty where it does
    /// not tell.
    pub cores: String,
}

/// A rank among those of its machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Neighbours {
    /// Its number there, from 0.
    pub local_rank: usize,
    /// How many ranks have its cores, itself included.
    pub on_same_cores: usize,
}

impl Seat {
    /// Returns the seat of this process, which runs on `host`.
    #[cfg(feature = "mpi")]
    pub fn on(host: String) -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let cores = status
            .lines()
            .find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        Self {
            host,
            cores: cores.unwrap_or_default().into(),
        }
    }
}

impl Neighbours {
    /// The place of a process that is alone.
    pub(crate) const NONE: Self = Self {
        local_rank: 0,
        on_same_cores: 1,
    };

    /// Finds the place of one rank, from the seats of all.
    pub(crate) fn of(rank: usize, seats: &[Seat]) -> Self {
        let own = &seats[rank];
        Self {
            local_rank: seats[..rank]
                .iter()
                .filter(|seat| seat.host == own.host)
                .count(),
            on_same_cores: seats
                .iter()
                .filter(|seat| seat.host == own.host && seat.cores == own.cores)
                .count(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ranks_of_one_host_and_binding_divide_their_cores() {
        let seats = [("a", "0-7"), ("b", "0-7"), ("a", "8-15"), ("a", "0-7")];
        let seats = seats.map(|(host, cores)| Seat {
            host: host.into(),
            cores: cores.into(),
        });
        let found = [0, 1, 2, 3]
            .map(|rank| Neighbours::of(rank, &seats))
            .map(|n| (n.local_rank, n.on_same_cores));
        assert_eq!(found, [(0, 2), (0, 1), (1, 1), (2, 2)]);
    }
}
