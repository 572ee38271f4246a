//! Tells from the environment which launcher has started this process. It does no I/O.

use super::{Ancestor, Discovery, Job, LOOPBACK, LaunchInfo, RootHost, SecretChannel, Spread};
use crate::bootstrap::variables::{Variables, number};
use crate::error::{Error, Result};

/// What a launcher sets.
struct Launcher {
    name: &'static str,
    rank: &'static str,
    size: &'static str,
    /// How many of the ranks are on this host.
    local_size: Option<&'static str>,
    /// Tells this launcher from others that set the same rank variable.
    mark: Option<&'static str>,
    /// The programs that start its ranks on a node, and do not descend from the user's command.
    daemons: &'static [&'static str],
    /// The variables that name one launch, and are the same for all its ranks.
    naming: &'static [&'static str],
    /// Works out how to find rank 0. Its second argument says whether the whole job is on this host.
    discovery: fn(&Variables, bool) -> Result<Option<Discovery>>,
}

const OUR_RANK: &str = "RINGSPAN_RANK";
const OUR_SIZE: &str = "RINGSPAN_SIZE";

impl Launcher {
    /// A launcher that sets only the rank, and leaves the rest to the user.
    const fn new(name: &'static str, rank: &'static str) -> Launcher {
        let discovery = |_: &Variables, _| Ok(None);
        Launcher {
            name,
            rank,
            size: OUR_SIZE,
            local_size: None,
            mark: None,
            daemons: &[],
            naming: &[],
            discovery,
        }
    }

    fn variables(&self) -> impl Iterator<Item = &'static str> {
        let size = Some(self.size).filter(|size| *size != OUR_SIZE);
        [Some(self.rank), size, self.local_size, self.mark].into_iter().flatten()
    }

    /// The rank, and the size if that is set.
    fn rank_and_size(&self, env: &Variables) -> Result<(usize, Option<usize>)> {
        Ok((env.get(self.rank, number)?.unwrap_or(0), env.get(self.size, number)?))
    }

    fn describe(&self, env: &Variables) -> Result<String> {
        let (rank, size) = self.rank_and_size(env)?;
        let size = size.map(|size| format!(" and {}={size}", self.size)).unwrap_or_default();
        Ok(format!("{}={rank}{size} ({})", self.rank, self.name))
    }
}

/// If several launchers give a process the same rank and size, the first in this list is used.
const LAUNCHERS: [Launcher; 9] = [
    Launcher {
        size: "WORLD_SIZE",
        local_size: Some("LOCAL_WORLD_SIZE"),
        discovery: torchrun,
        ..Launcher::new("torchrun", "RANK")
    },
    Launcher {
        size: "OMPI_COMM_WORLD_SIZE",
        local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        daemons: &["orted", "prted"],
        naming: &["PMIX_NAMESPACE"],
        discovery: open_mpi,
        ..Launcher::new("Open MPI", "OMPI_COMM_WORLD_RANK")
    },
    // With `-pmi-port`, Hydra leaves an outer launcher's PMI_RANK as it is.
    Launcher { daemons: &["hydra_pmi_proxy"], ..Launcher::new("Hydra", "PMI_ID") },
    Launcher {
        size: "PMI_SIZE",
        local_size: Some("MPI_LOCALNRANKS"),
        mark: Some("MPI_LOCALRANKID"),
        daemons: &["hydra_pmi_proxy"],
        discovery: pmi,
        ..Launcher::new("Hydra", "PMI_RANK")
    },
    // This comes before PMI. `srun` may offer that too, but only to one program in each task.
    Launcher {
        size: "SLURM_STEP_NUM_TASKS",
        mark: Some("SLURM_STEP_ID"),
        daemons: &["slurmstepd"],
        naming: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
        discovery: srun,
        ..Launcher::new("srun", "SLURM_PROCID")
    },
    Launcher { size: "PMI_SIZE", discovery: pmi, ..Launcher::new("PMI", "PMI_RANK") },
    Launcher { discovery: open_mpi, ..Launcher::new("PMIx", "PMIX_RANK") },
    Launcher::new("PALS", "PALS_RANKID"),
    Launcher::new("Kubernetes", "JOB_COMPLETION_INDEX"),
];

/// Slurm numbers the steps that are no job of ranks, such as the shell of `salloc`, from here.
const FIRST_SPECIAL_STEP: u64 = 0xffff_fff0;

/// Finds this process's launcher, rank and size. `ancestors` begins with the process itself, and is
/// read only if launchers are nested.
pub(crate) fn detect(
    env: &Variables,
    ancestors: impl Iterator<Item = Ancestor>,
) -> Result<LaunchInfo> {
    let by_hand = Launcher::new("RINGSPAN_RANK", OUR_RANK);
    let own_size = env.get(OUR_SIZE, number::<usize>)?;
    let is_by_hand = env.text(OUR_RANK)?.is_some() || own_size == Some(1);
    let launcher = if is_by_hand { Some(&by_hand) } else { innermost(env, ancestors)? };
    let Some(launcher) = launcher else { return alone(env) };
    let Launcher { rank: rank_name, size: size_name, .. } = *launcher;

    let Some(size) = env.get(size_name, number)? else {
        let fix = format!("{rank_name} needs it; {OUR_SIZE}=1 makes this process a group of one");
        return Err(Error::setting(size_name, "", fix));
    };
    if let Some(own_size) = own_size.filter(|own_size| *own_size != size) {
        let reason = format!("{size_name} is {size}; unset it, or set {OUR_RANK} too");
        return Err(Error::setting(OUR_SIZE, own_size, reason));
    }
    let rank = env.get(rank_name, number)?.unwrap_or(0);
    if rank >= size && !is_by_hand {
        let reason = format!("it must be below {size_name}, {size}");
        return Err(Error::setting(rank_name, rank, reason));
    }
    let local_size = launcher.local_size.map(|name| env.get(name, number)).transpose()?.flatten();
    let is_needed = size > 1 && env.text("RINGSPAN_ADDR")?.is_none();
    let discovery =
        if is_needed { (launcher.discovery)(env, local_size == Some(size))? } else { None };
    let name = job_name(env, launcher.naming)?;
    Ok(LaunchInfo { launcher: launcher.name, rank, size, name, discovery })
}

/// Finds the launcher nearest to this process. An outer launcher's variables are inherited through
/// an inner one, so the inner launcher is the one whose variables the fewest ancestors have.
fn innermost(
    env: &Variables,
    ancestors: impl Iterator<Item = Ancestor>,
) -> Result<Option<&'static Launcher>> {
    let is_special = |step: Option<u64>| step.is_some_and(|step| step >= FIRST_SPECIAL_STEP);
    let is_shell = is_special(env.get("SLURM_STEP_ID", number)?);
    let mut present = Vec::new();
    for launcher in &LAUNCHERS {
        let is_marked = env.text(launcher.mark.unwrap_or(launcher.rank))?.is_some();
        let is_ruled_out = is_shell && launcher.name == "srun";
        if is_marked && env.text(launcher.rank)?.is_some() && !is_ruled_out {
            present.push(launcher);
        }
    }
    // No launcher starts a pod, so Kubernetes is never the inner one.
    if present.len() > 1 {
        present.retain(|it| it.name != "Kubernetes");
    }
    if present.len() < 2 {
        return Ok(present.pop());
    }
    let ancestors = Vec::from_iter(ancestors);
    let depth = |launcher: &Launcher| {
        let agrees = |it: &Variables| launcher.variables().all(|key| it.raw(key) == env.raw(key));
        let seen = ancestors.iter().zip(1..).filter_map(|(it, at)| Some((it.env.as_ref()?, at)));
        seen.take_while(|(it, _)| agrees(it)).last().map_or(0, |(_, at)| at)
    };
    let least: usize = present.iter().map(|it| depth(it)).min().unwrap_or(0);
    present.retain(|it| depth(it) == least);
    break_tie(env, present, ancestors.get(least).map_or("", |it| &it.name))
}

/// Chooses among launchers whose variables all first appear in a child of the program `parent`. A
/// daemon gives its child the environment of the user's command, with any outer launcher's in it.
fn break_tie(
    env: &Variables,
    mut tied: Vec<&'static Launcher>,
    parent: &str,
) -> Result<Option<&'static Launcher>> {
    let is_agent = env.text("TORCHELASTIC_RUN_ID")?.is_some();
    // A script may set these before it calls a launcher, or under one before an `exec`.
    let is_script = |it: &Launcher| it.name == "torchrun" && !is_agent;
    if let Some(&inner) = tied.iter().find(|it| it.daemons.contains(&parent)) {
        tied.retain(|it| (it.name, it.rank) == (inner.name, inner.rank) || is_script(it));
    } else if is_agent && tied.iter().any(|it| it.name == "torchrun") {
        tied.retain(|it| it.name == "torchrun");
    }
    let Some((&first, others)) = tied.split_first() else { return Ok(None) };
    let (rank, size) = first.rank_and_size(env)?;
    // Every job has a rank 0. So if a script claims a group of one, another launcher that gives
    // rank 0 and no size does not confirm that.
    let is_doubtful =
        is_script(first) && size == Some(1) && others.iter().all(|it| it.size == OUR_SIZE);
    for other in others {
        let (its_rank, its_size) = other.rank_and_size(env)?;
        let differs = its_rank != rank || size.zip(its_size).is_some_and(|(a, b)| a != b);
        if differs || is_doubtful {
            let reason = format!(
                "{} may be the inner launcher's, or {}; unset the outer one's, or set {OUR_RANK}, \
                 {OUR_SIZE} and RINGSPAN_ADDR",
                first.describe(env)?,
                other.describe(env)?
            );
            return Err(Error::setting(first.rank, rank, reason));
        }
    }
    Ok(Some(first))
}

/// Returns a group of one, or an error if some variable suggests a larger job. Without that error,
/// each of the job's processes would reduce only its own data and report success.
fn alone(env: &Variables) -> Result<LaunchInfo> {
    let launchers = LAUNCHERS.iter().filter(|it| it.name != "srun" && it.size != OUR_SIZE);
    for (rank, size) in launchers.map(|it| (it.rank, it.size)).chain([(OUR_RANK, OUR_SIZE)]) {
        if env.get(size, number::<usize>)?.is_some_and(|size| size != 1) {
            return Err(Error::setting(rank, "", format!("{size} needs it")));
        }
    }
    // A batch script is task 0 of no step.
    if env.get("SLURM_PROCID", number::<usize>)?.is_some_and(|task| task > 0) {
        return Err(Error::setting("SLURM_STEP_ID", "", "SLURM_PROCID needs it"));
    }
    if env.text("RINGSPAN_ADDR")?.is_some() {
        return Err(Error::setting(OUR_SIZE, "", "RINGSPAN_ADDR needs it, and RINGSPAN_RANK"));
    }
    let launcher = "no launcher";
    Ok(LaunchInfo { launcher, rank: 0, size: 1, name: String::new(), discovery: None })
}

/// The values of these variables, as one name.
fn job_name(env: &Variables, variables: &[&'static str]) -> Result<String> {
    let values = variables.iter().map(|name| Ok(env.text(name)?.unwrap_or_default()));
    Ok(values.collect::<Result<Vec<_>>>()?.join(" "))
}

/// For a name that the launcher gives to no other job.
fn known(name: String, host: &str, channel: Option<SecretChannel>) -> Discovery {
    Discovery::Known(RootHost::unique(Job { name, host: host.to_owned() }, channel))
}

/// The count of restarts is no part of the name, since each node's agent keeps its own.
fn torchrun(env: &Variables, is_local: bool) -> Result<Option<Discovery>> {
    let Some(host) = env.text("MASTER_ADDR")? else { return Ok(None) };
    // Scripts set these variables too, and then nobody may hold the port to keep it unique.
    let is_agent = env.text("TORCHELASTIC_RUN_ID")?.is_some();
    let mut parts =
        vec!["MASTER_PORT", if is_agent { "TORCHELASTIC_RUN_ID" } else { "SLURM_JOB_ID" }];
    if !is_agent {
        parts.extend(whole_launch(env)?);
    }
    let name = job_name(env, &parts)?;
    let stays_on_loopback = is_local && (is_agent || host.eq_ignore_ascii_case("localhost"));
    let host = if stays_on_loopback { LOOPBACK } else { host.trim_matches(['[', ']']) };
    let spread = match env.text("LOCAL_WORLD_SIZE")? {
        _ if is_local => Spread::OneHost,
        Some(_) => Spread::SeveralHosts,
        None => Spread::Unknown,
    };
    let (job, reserved) = (Job { name, host: host.to_owned() }, env.get("MASTER_PORT", number)?);
    let root = RootHost { job, reserved, is_unique: false, spread, secret_channel: None };
    Ok(Some(Discovery::Known(root)))
}

/// If a script's job has as many ranks as the launch that it runs in, returns the variable that
/// names that launch. Only the sizes are compared, because a script may renumber some of its ranks,
/// and all ranks must arrive at the same name.
fn whole_launch(env: &Variables) -> Result<Option<&'static str>> {
    let world = env.get("WORLD_SIZE", number::<usize>)?;
    // Open MPI comes first, since its daemons are a step on some of its nodes only.
    if env.get("OMPI_COMM_WORLD_SIZE", number)? == world {
        return Ok(Some("PMIX_NAMESPACE"));
    }
    Ok((env.get("SLURM_STEP_NUM_TASKS", number)? == world).then_some("SLURM_STEP_ID"))
}

fn open_mpi(env: &Variables, is_local: bool) -> Result<Option<Discovery>> {
    // Before release 5 the namespace has only 16 bits that differ, but there is a random key.
    let mut name = job_name(env, &["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"])?;
    if name.trim().is_empty() {
        return Ok(None);
    }
    if is_local {
        // Containers that share a network can agree in host name and process id, but not in a port.
        name += &job_name(env, &["PMIX_SERVER_URI2"])?;
        return Ok(Some(known(name, LOOPBACK, Some(SecretChannel::Pmix))));
    }
    Ok(Some(Discovery::Pmix { name }))
}

fn pmi(env: &Variables, is_local: bool) -> Result<Option<Discovery>> {
    let Some(fd) = env.get("PMI_FD", number::<i32>)? else { return Ok(None) };
    // Hydra passes on what the user called this host, which need not be what it calls itself.
    let called = env.text("MPIR_CVAR_CH3_INTERFACE_HOSTNAME")?.or(env.text("PMI_HOSTNAME")?);
    let own_host = match called.filter(|host| host != "localhost" && !host.starts_with("127.")) {
        _ if is_local => LOOPBACK.to_owned(),
        Some(host) => host,
        None => nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned(),
    };
    Ok(Some(Discovery::Pmi { fd, own_host }))
}

fn srun(env: &Variables, _: bool) -> Result<Option<Discovery>> {
    let name = job_name(env, &["SLURM_JOB_ID", "SLURM_STEP_ID"])?;
    let pmix = env.text("PMIX_RANK")?.map(|_| SecretChannel::Pmix);
    let channel = pmix.or(env.get("PMI_FD", number)?.map(SecretChannel::Pmi));
    if env.get("SLURM_STEP_NUM_NODES", number)? == Some(1u64) {
        return Ok(Some(known(name, LOOPBACK, channel)));
    }
    Ok(env.get("SLURM_STEP_NODELIST", first_node)?.map(|host| known(name, &host, channel)))
}

/// The first host of a list such as `rack[1-2]n[007-015,020],login`.
fn first_node(list: &str) -> std::result::Result<String, String> {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (plain, tail) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        host += plain;
        let Some(ranges) = tail.strip_prefix('[') else { return Ok(host) };
        let (ranges, tail) = ranges.split_once(']').ok_or("a `[` is not closed")?;
        host += ranges.split([',', '-']).next().unwrap_or_default();
        rest = tail;
    }
}

#[cfg(test)]
mod tests;
