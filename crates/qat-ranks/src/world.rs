//! The one group of this process, which it joins when it first needs to.

use std::sync::OnceLock;

use anyhow::{Result, anyhow};

use crate::Group;
use crate::launcher::{ALONE, Launch};

static WORLD: OnceLock<Result<Option<Group>, String>> = OnceLock::new();

impl Group {
    /// The ranks that a launcher has started with this process. It is an error if there are others that cannot be
    /// reached, as each would then do all the work, and write over the results of the rest.
    pub fn world() -> Result<&'static Self> {
        let join = |launch: Launch| {
            connect(&launch)
                .map_err(|error| format!("{launch}, but {error:#}; or set {ALONE}=1 if each has its own job"))
        };
        match WORLD.get_or_init(|| Launch::of_this_process().map(join).transpose()) {
            Ok(group) => Ok(group.as_ref().unwrap_or(Self::alone())),
            Err(message) => Err(anyhow!("{message}")),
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
    // A launcher takes an exit without MPI_Finalize for a crash, and only the exit tells that no more work will come.
    #[allow(unsafe_code, reason = "`leave` is a plain function that does not unwind")]
    unsafe {
        libc::atexit(leave)
    };
    Ok(group)
}
