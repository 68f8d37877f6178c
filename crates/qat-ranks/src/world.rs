//! The one group of this process, which it joins when it first needs to.

use std::sync::OnceLock;

use anyhow::Result;
use qat_base::ErrorKind;

use crate::group::Group;
use crate::launcher::{ALONE, Launch};

/// The group, `None` for a process that is alone, or the reason why it could not join.
static WORLD: OnceLock<Result<Option<Group>, String>> = OnceLock::new();

impl Group {
    /// Returns the ranks that a launcher has started with this process. It is an error if there are
    /// others that cannot be reached, as each would then do all the work, and write over the
    /// results of the rest.
    pub fn world() -> Result<&'static Self> {
        let join = |launch: Launch| {
            connect(&launch).map_err(|error| {
                format!("{launch}, but {error:#}; or set {ALONE}=1 if each has its own job")
            })
        };
        match WORLD.get_or_init(|| Launch::of_this_process().map(join).transpose()) {
            Ok(group) => Ok(group.as_ref().unwrap_or(Self::alone())),
            Err(message) => Err(ErrorKind::Ranks.error(message)),
        }
    }
}

#[cfg(not(feature = "mpi"))]
fn connect(_: &Launch) -> Result<Group> {
    anyhow::bail!("this build has no MPI support; build with --features mpi, or start one process")
}

#[cfg(feature = "mpi")]
fn connect(launch: &Launch) -> Result<Group> {
    extern "C" fn leave() {
        if let Some(Ok(Some(group))) = WORLD.get() {
            group.leave();
        }
    }
    let ranks = launch.ranks;
    let group = Group::new(move || crate::mpi::connect(ranks))?;
    // A launcher takes an exit without MPI_Finalize for a crash, and only the exit tells that no
    // more work will come.
    #[allow(unsafe_code, reason = "only the C library can run code at the exit")]
    // SAFETY: `leave` is a plain function that lives as long as the process, and does not unwind.
    unsafe {
        libc::atexit(leave)
    };
    Ok(group)
}
