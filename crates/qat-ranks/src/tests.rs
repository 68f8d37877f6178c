//! Tests of the protocol, with threads for ranks.

use std::collections::BTreeMap;
use std::sync::{Arc, Barrier, Mutex};

use anyhow::{Result, ensure};
use qat_base::ErrorKind;

use crate::exchange::Exchange;
use crate::group::Group;
use crate::machine::Seat;

const RANKS: usize = 3;

/// The memory in which threads leave their messages for each other.
struct Mailboxes {
    messages: Mutex<[Vec<u8>; RANKS]>,
    barrier: Barrier,
}

struct ThreadExchange {
    rank: usize,
    shared: Arc<Mailboxes>,
}

impl Exchange for ThreadExchange {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        RANKS
    }

    fn gather(&mut self, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let Mailboxes { messages, barrier } = &*self.shared;
        messages.lock().unwrap()[self.rank] = own.into();
        barrier.wait();
        let all = messages.lock().unwrap().to_vec();
        barrier.wait();
        Ok(all)
    }

    fn sum(&mut self, own: &[f32], sums: &mut [f32]) -> Result<()> {
        let all: Vec<Vec<f32>> =
            crate::link::parse_all("sums", &self.gather(&serde_json::to_vec(own)?)?)?;
        for (at, sum) in sums.iter_mut().enumerate() {
            *sum = all.iter().map(|values| values[at]).sum();
        }
        Ok(())
    }
}

/// Does the work on each of three ranks, and returns what each gets.
pub fn on_ranks<T: Send>(work: impl Fn(&Group) -> Result<T> + Sync) -> [Result<T, String>; RANKS] {
    let shared = Arc::new(Mailboxes {
        messages: Mutex::default(),
        barrier: Barrier::new(RANKS),
    });
    let work = &work;
    std::thread::scope(|scope| {
        let start = |rank| {
            let exchange = ThreadExchange {
                rank,
                shared: shared.clone(),
            };
            let seat = Seat {
                host: "a".into(),
                cores: "0".into(),
            };
            scope.spawn(move || {
                let group = Group::new(|| Ok((Box::new(exchange) as _, seat))).unwrap();
                let outcome = work(&group).map_err(|error| format!("{error:#}"));
                group.leave();
                outcome
            })
        };
        [0, 1, 2].map(start).map(|thread| thread.join().unwrap())
    })
}

fn all_fail_with(message: &str) -> [Result<(), String>; 3] {
    [0; 3].map(|_| Err(message.into()))
}

#[test]
fn every_rank_gets_the_sums() {
    let sums = on_ranks(|group| {
        let rank = group.rank();
        let mut sums = [0.0; 2];
        group
            .start(move |link| {
                Ok((
                    link.sum(rank as u64, &[1.0, 2.0 * rank as f32], &mut sums)?,
                    sums,
                ))
            })
            .wait()
    });
    assert_eq!(sums, [0; 3].map(|_| Ok((3, [3.0, 6.0]))));
}

#[test]
fn a_failure_at_any_point_ends_every_rank_with_its_message() {
    for failing_step in 0..3 {
        let outcomes = on_ranks(|group| {
            group.together(|| {
                (0..3).try_for_each(|step| {
                    ensure!((group.rank(), step) != (1, failing_step), "a bad label");
                    group.any("steps", false).map(drop)
                })
            })
        });
        assert_eq!(outcomes, all_fail_with("rank 1: a bad label"));
    }
    assert_eq!(
        on_ranks(|group| group.together(|| anyhow::bail!("no such file"))),
        all_fail_with("no such file")
    );
}

#[test]
fn a_failed_section_can_be_forgiven_unless_the_failure_lay_outside_it() {
    let run = |fails_outside: bool| {
        on_ranks(|group| {
            group.together(|| {
                ensure!(!fails_outside || group.rank() != 2, "outside");
                let trial = group.together(|| {
                    ensure!(group.rank() != 0, "inside");
                    group.any("tries", true)
                });
                Ok((trial.is_err(), group.run_on_root("decides", || Ok(7))?))
            })
        })
    };
    assert_eq!(run(false), [0; 3].map(|_| Ok((true, 7))));
    assert_eq!(run(true), [0; 3].map(|_| Err("rank 2: outside".into())));
}

#[test]
fn a_rank_that_leaves_or_does_something_else_is_an_error() {
    let [_, stayed, _] = on_ranks(|group| {
        if group.rank() == 2 {
            Ok(true)
        } else {
            group.any("steps", true)
        }
    });
    assert!(
        stayed
            .unwrap_err()
            .starts_with("rank 2: its process has ended")
    );
    let [first, ..] =
        on_ranks(|group| group.any(if group.rank() == 1 { "scores" } else { "steps" }, true));
    assert!(
        first
            .unwrap_err()
            .starts_with("rank 0 steps, but rank 1 scores;")
    );
}

#[test]
fn a_differing_setting_is_named() {
    let facts = |rank: usize| {
        BTreeMap::from([
            ("`lr`".into(), "1".into()),
            ("`seed`".into(), (rank / 2).to_string()),
        ])
    };
    let [first, ..] = on_ranks(|group| group.ensure_same(|| Ok(facts(group.rank()))));
    assert!(
        first
            .unwrap_err()
            .starts_with("`seed` is 0 on rank 0, but 1 on rank 2;")
    );
}

#[test]
fn an_error_keeps_its_kind_and_cause_on_the_rank_that_raised_it() {
    let outcomes = on_ranks(|group| {
        let work = || {
            if group.rank() == 1 {
                let error = anyhow::Error::new(std::io::Error::other("no disk")).context("d.npz");
                return Err(ErrorKind::InvalidData.wrap(error));
            }
            group.any("steps", true)
        };
        let error = group.together(|| group.together(work)).unwrap_err();
        assert_eq!(format!("{error:#}"), "rank 1: d.npz: no disk");
        Ok((
            ErrorKind::of(&error),
            error.root_cause().is::<std::io::Error>(),
        ))
    });
    let elsewhere = Ok((Some(ErrorKind::Ranks), false));
    assert_eq!(
        outcomes,
        [
            elsewhere.clone(),
            Ok((Some(ErrorKind::InvalidData), true)),
            elsewhere
        ]
    );
}
