use super::*;

const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=2 SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 \
    SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=n[007-008]";
const HYDRA: &str = "PMI_RANK=1 PMI_SIZE=2 PMI_FD=9 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
const OPEN_MPI: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 PMIX_RANK=2 PMIX_NAMESPACE=j";
const TORCHRUN: &str = "RANK=3 WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=29500 TORCHELASTIC_RUN_ID=x";
const POD: &str = "RANK=0 WORLD_SIZE=1";
/// The environment of a daemon, and one that cannot be read.
const BARE: &[&str] = &["PATH=/bin"];
const HIDDEN: &[&str] = &[];

/// Of two values for a name, the first counts.
fn variables(parts: &[&str]) -> Variables {
    let pairs = parts.iter().flat_map(|part| part.split_whitespace());
    pairs.map(|it| it.split_once('=').unwrap()).map(|(k, v)| (k.into(), v.into())).collect()
}

fn launched(parts: &[&str]) -> Result<LaunchInfo> {
    detect(&variables(parts), std::iter::empty())
}

fn place(parts: &[&str]) -> (&'static str, usize, usize) {
    launched(parts).map(|it| (it.launcher, it.rank, it.size)).unwrap()
}

/// The place of the first of a line of processes, each with its program and its environment.
fn nested(line: &[(&str, &[&str])]) -> Result<(&'static str, usize, usize)> {
    let ancestors = line.iter().map(|(name, parts)| Ancestor {
        name: (*name).to_owned(),
        env: (!parts.is_empty()).then(|| variables(parts)),
    });
    detect(&variables(line[0].1), ancestors).map(|it| (it.launcher, it.rank, it.size))
}

fn job(parts: &[&str]) -> Job {
    match launched(parts).unwrap().discovery {
        Some(Discovery::Known(root)) => root.job,
        other => panic!("{other:?}"),
    }
}

#[test]
fn launchers_that_agree_or_are_marked_need_no_ancestors() {
    assert_eq!(place(&[SRUN]), ("srun", 5, 8));
    assert_eq!(place(&[OPEN_MPI]), ("Open MPI", 2, 3));
    assert_eq!(place(&[SRUN, OPEN_MPI, TORCHRUN, "JOB_COMPLETION_INDEX=1"]), ("torchrun", 3, 4));
    assert_eq!(place(&[SRUN, "PMI_RANK=5 PMI_SIZE=8 PMI_FD=4 PMIX_RANK=5"]), ("srun", 5, 8));
    assert_eq!(place(&[SRUN, "WORLD_SIZE=16"]), ("srun", 5, 8));
    assert_eq!(place(&[TORCHRUN, "RINGSPAN_RANK=0 RINGSPAN_SIZE=9"]), ("RINGSPAN_RANK", 0, 9));
    assert_eq!(place(&[TORCHRUN, "RINGSPAN_SIZE=1"]), ("RINGSPAN_RANK", 0, 1));
}

#[test]
fn ancestors_tell_which_launcher_is_the_inner_one() {
    let by = |line: &[(&str, &[&str])]| nested(line).unwrap().0;
    assert_eq!(by(&[("a", &[OPEN_MPI, POD]), ("mpirun", &[POD]), ("sh", &[POD])]), "Open MPI");
    assert_eq!(by(&[("a", &[OPEN_MPI, POD]), ("sh", &[OPEN_MPI]), ("orted", BARE)]), "torchrun");
    // A worker can get the very rank and size that its pod has.
    let worker = [POD, "LOCAL_WORLD_SIZE=1", OPEN_MPI];
    assert_eq!(by(&[("a", &worker), ("python", &[POD, OPEN_MPI]), ("sh", &[POD])]), "torchrun");
    // A container's runtime may be setuid.
    assert_eq!(by(&[("a", &[SRUN, OPEN_MPI]), ("suid", HIDDEN), ("mpirun", &[SRUN])]), "Open MPI");
}

#[test]
fn a_daemon_that_has_no_launchers_variables_is_the_inner_ones() {
    let all = [SRUN, HYDRA, OPEN_MPI, TORCHRUN];
    for (daemon, place) in [
        ("slurmstepd", ("srun", 5, 8)),
        ("hydra_pmi_proxy", ("Hydra", 1, 2)),
        ("orted", ("Open MPI", 2, 3)),
        ("prted", ("Open MPI", 2, 3)),
    ] {
        for env in [BARE, HIDDEN] {
            assert_eq!(nested(&[("a", &all), (daemon, env)]).unwrap(), place);
            assert_eq!(nested(&[("a", &all), ("sh", &all), (daemon, env)]).unwrap(), place);
        }
    }
}

#[test]
fn launchers_that_disagree_are_both_named_if_nothing_tells_the_inner_one() {
    let names = |line: &[(&str, &[&str])], both: [&str; 2]| {
        let message = nested(line).unwrap_err().to_string();
        assert!(both.iter().chain(&["unset"]).all(|it| message.contains(it)), "{message}");
    };
    for task in ["SLURM_PROCID=0", "SLURM_PROCID=5"] {
        names(&[("a", &[task, SRUN, POD]), ("slurmstepd", HIDDEN)], ["WORLD_SIZE=1", task]);
    }
    names(&[("a", &[HYDRA, POD]), ("hydra_pmi_proxy", BARE)], ["WORLD_SIZE=1", "PMI_SIZE=2"]);
    names(&[("a", &[SRUN, HYDRA])], ["Hydra", "srun"]);
    // The hidden process may be the inner launcher.
    names(&[("a", &[SRUN, OPEN_MPI]), ("b", HIDDEN), ("slurmstepd", BARE)], ["Open MPI", "srun"]);
}

#[test]
fn a_launcher_that_gives_no_size_can_be_the_inner_one() {
    let step = "SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMI_RANK=0 PMI_SIZE=1";
    for proxy in [&[step][..], BARE] {
        let under =
            |own| nested(&[("a", &[own, "MPI_LOCALRANKID=0", step]), ("hydra_pmi_proxy", proxy)]);
        assert_eq!(under("PMI_ID=3 RINGSPAN_SIZE=8").unwrap(), ("Hydra", 3, 8));
        assert!(under("PMI_ID=0").unwrap_err().to_string().starts_with("RINGSPAN_SIZE is"));
    }
    assert!(launched(&[POD, "PALS_RANKID=0"]).is_err());
    assert_eq!(place(&["RANK=2 WORLD_SIZE=4 PALS_RANKID=2"]), ("torchrun", 2, 4));
    assert_eq!(place(&["RANK=3 WORLD_SIZE=4 JOB_COMPLETION_INDEX=2"]), ("torchrun", 3, 4));
    // The size is the user's, so where it is set says nothing of the launcher.
    let sized = [OPEN_MPI, "RINGSPAN_SIZE=3"];
    assert_eq!(nested(&[("a", &sized), ("sh", &[OPEN_MPI])]).unwrap().0, "Open MPI");
}

#[test]
fn a_script_may_repeat_what_its_launcher_says() {
    let task = ["RANK=5 WORLD_SIZE=8 MASTER_ADDR=a", SRUN];
    assert_eq!(nested(&[("a", &task), ("slurmstepd", HIDDEN)]).unwrap(), ("torchrun", 5, 8));
    assert_eq!(place(&task), ("torchrun", 5, 8));
}

#[test]
fn a_shell_in_an_allocation_is_a_group_of_one() {
    let allocation = "SLURM_JOB_ID=7 SLURM_NTASKS=8";
    let interactive = "SLURM_PROCID=0 SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=8";
    for shell in ["", "SLURM_PROCID=0", interactive] {
        assert_eq!(place(&[allocation, shell]), ("no launcher", 0, 1));
    }
}

#[test]
fn a_launched_process_is_never_quietly_alone() {
    for (set, blamed) in [
        ("RANK=0", "WORLD_SIZE"),
        ("WORLD_SIZE=2", "RANK"),
        ("OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK=0", "PMI_SIZE"),
        ("PMI_ID=0", "RINGSPAN_SIZE"),
        ("PMIX_RANK=0", "RINGSPAN_SIZE"),
        ("PALS_RANKID=0", "RINGSPAN_SIZE"),
        ("JOB_COMPLETION_INDEX=0", "RINGSPAN_SIZE"),
        ("SLURM_PROCID=1", "SLURM_STEP_ID"),
        ("SLURM_PROCID=0 SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS"),
        ("RINGSPAN_ADDR=a:1", "RINGSPAN_SIZE"),
        ("RINGSPAN_SIZE=2", "RINGSPAN_RANK"),
        ("RINGSPAN_SIZE=2 RANK=0 WORLD_SIZE=3", "RINGSPAN_SIZE"),
        ("RANK=2 WORLD_SIZE=2", "RANK"),
    ] {
        let message = launched(&[set]).unwrap_err().to_string();
        assert!(message.starts_with(&format!("{blamed} is")), "{set}: {message}");
    }
    assert_eq!(place(&["JOB_COMPLETION_INDEX=2 RINGSPAN_SIZE=4"]), ("Kubernetes", 2, 4));
}

#[test]
fn jobs_that_can_share_a_host_differ_in_name() {
    let by_script = "RANK=5 WORLD_SIZE=8 MASTER_ADDR=a MASTER_PORT=29500";
    let local = "OMPI_COMM_WORLD_LOCAL_SIZE=3";
    for (change, base) in [
        ("SLURM_STEP_ID=3", &[SRUN][..]),
        ("SLURM_JOB_ID=8", &[SRUN]),
        ("MASTER_PORT=29501", &[TORCHRUN]),
        ("TORCHELASTIC_RUN_ID=y", &[TORCHRUN]),
        ("SLURM_JOB_ID=8", &[by_script, SRUN]),
        ("SLURM_STEP_ID=3", &[by_script, SRUN]),
        ("PMIX_NAMESPACE=k", &["RANK=2 WORLD_SIZE=3", by_script, OPEN_MPI]),
        ("PMIX_NAMESPACE=k", &[OPEN_MPI, local]),
    ] {
        assert_ne!(job(&[&[change], base].concat()).name, job(base).name, "{change}");
    }
    assert_eq!(job(&["TORCHELASTIC_RESTART_COUNT=1", TORCHRUN, SRUN]), job(&[TORCHRUN]));
}

#[test]
fn the_ranks_of_a_scripts_job_agree_on_its_name() {
    let discovery = |own| {
        let env = variables(&[own, "MASTER_ADDR=a MASTER_PORT=29500", SRUN]);
        torchrun(&env, false).unwrap().unwrap()
    };
    assert_eq!(discovery("RANK=5 WORLD_SIZE=8"), discovery("RANK=2 WORLD_SIZE=8 SLURM_PROCID=1"));
    assert_eq!(
        discovery("RANK=5 WORLD_SIZE=16"),
        discovery("RANK=13 WORLD_SIZE=16 SLURM_STEP_ID=3")
    );
}

#[test]
fn a_job_on_one_host_stays_on_loopback() {
    assert_eq!((&*job(&[SRUN]).host, &*job(&[TORCHRUN]).host), ("n007", "a"));
    assert_eq!(job(&["SLURM_STEP_NUM_NODES=1", SRUN]).host, LOOPBACK);
    assert_eq!(job(&["LOCAL_WORLD_SIZE=4", TORCHRUN]).host, LOOPBACK);
    assert_eq!(launched(&[SRUN, "RINGSPAN_ADDR=a:1"]).unwrap().discovery, None);
}

#[test]
fn node_lists_keep_their_padding() {
    for (list, first) in [
        ("a", "a"),
        ("a-1,b[1-2]", "a-1"),
        ("n[001,007-015],h2", "n001"),
        ("rack[1-2]n[07-15]-ib,x", "rack1n07-ib"),
    ] {
        assert_eq!(first_node(list).as_deref(), Ok(first));
    }
    assert!(first_node("n[1-2").is_err());
}
