//! Presents measurements as the table and the JSON of nccl-tests. It measures nothing.

mod json;
mod screen;
mod stop;
mod table;

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde::Serialize;

pub(crate) use self::json::FORMAT_VERSION;
use self::screen::Screen;
pub(crate) use self::stop::outlive_the_report;
use crate::sim::Model;
use crate::sweep::Case;
use crate::{complain, out_of_memory};

/// How long a process that is out of memory waits for another thread to finish saving the report.
const SAVE_TIME: Duration = Duration::from_secs(5);

/// What was measured, on what, and how.
#[derive(Default, Serialize)]
pub(crate) struct Header {
    /// The subcommand that made the figures.
    pub(crate) command: &'static str,
    pub(crate) collective: String,
    pub(crate) ranks: usize,
    pub(crate) transport: String,
    pub(crate) kernel: String,
    pub(crate) memory: String,
    pub(crate) method: String,
    /// Which statistic over the ranks a time is.
    pub(crate) average: String,
    pub(crate) reproducible: bool,
    /// What a tree serves, or why none does.
    pub(crate) aggregation: String,
    pub(crate) checks: u32,
    /// Present if the figures are modelled, not measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) model: Option<Model>,
    #[serde(skip)]
    pub(crate) devices: Vec<String>,
    /// The host name and process id of each rank.
    #[serde(skip)]
    pub(crate) hosts: Vec<(String, u32)>,
    /// Free text, shown under the other lines of the table's header.
    #[serde(skip)]
    pub(crate) notes: String,
}

/// The figures of one call, either out of place or in place.
#[derive(Clone)]
pub(crate) struct Timing {
    pub(crate) seconds: f64,
    /// The calls that `seconds` is the mean of.
    pub(crate) iterations: u32,
    /// Wrong elements on all ranks together; `None` if the result was not checked.
    pub(crate) wrong: Option<u64>,
    pub(crate) algorithm: Option<String>,
}

/// One line of the table.
pub(crate) struct Row {
    pub(crate) case: Case,
    pub(crate) out_of_place: Timing,
    pub(crate) in_place: Option<Timing>,
    /// Present in a modelled table, whose rows differ in their kind of memory.
    pub(crate) modelled: Option<Modelled>,
}

/// The memory of a modelled call, and why it takes as long as it does out of place.
pub(crate) struct Modelled {
    pub(crate) memory: String,
    /// What a rank pays once to register its arrays, which is in no call's time.
    pub(crate) register_seconds: f64,
    /// The least time that the links and the CPU or GPU allow.
    pub(crate) bound_seconds: f64,
    /// The resource that was in use for longest, and for how long.
    pub(crate) busiest: &'static str,
    pub(crate) busy_seconds: f64,
}

impl Row {
    /// The wrong elements that the checks found.
    pub(crate) fn wrong(&self) -> u64 {
        self.timings().filter_map(|timing| timing.wrong).sum()
    }

    /// A time as a fraction of the call's, out of place.
    fn share(&self, seconds: f64) -> f64 {
        if self.out_of_place.seconds > 0.0 { seconds / self.out_of_place.seconds } else { 0.0 }
    }

    fn timings(&self) -> impl Iterator<Item = &Timing> {
        std::iter::once(&self.out_of_place).chain(&self.in_place)
    }

    /// Algorithm and bus bandwidth, in 10⁹ bytes a second.
    fn bandwidths(&self, timing: &Timing) -> (f64, f64) {
        let bytes = self.case.bytes() as f64;
        // A coarse clock can measure no time at all.
        let algorithm = if timing.seconds > 0.0 { bytes / timing.seconds / 1e9 } else { 0.0 };
        (algorithm, algorithm * self.case.bus_factor())
    }
}

/// The figures of the footer.
struct Totals {
    /// `None` if nothing was checked.
    wrong: Option<u64>,
    bus_bandwidth: f64,
    /// In a modelled table, the same for each kind of memory.
    by_memory: Vec<(String, f64)>,
}

impl Totals {
    fn of(rows: &[Row]) -> Self {
        let mean = |rows: &[Row]| {
            let bus = || rows.iter().flat_map(|row| row.timings().map(|it| row.bandwidths(it).1));
            bus().sum::<f64>() / bus().count().max(1) as f64
        };
        let memory = |row: &Row| row.modelled.as_ref().map(|it| it.memory.clone());
        let kinds = rows.chunk_by(|a, b| memory(a) == memory(b));
        let timings = rows.iter().flat_map(Row::timings);
        Self {
            wrong: timings.filter_map(|timing| timing.wrong).reduce(|a, b| a + b),
            bus_bandwidth: mean(rows),
            by_memory: kinds.filter_map(|rows| Some((memory(&rows[0])?, mean(rows)))).collect(),
        }
    }
}

/// Prints the table as rows arrive, and writes the JSON file at the end, or when a signal such as
/// Ctrl-C's or a lack of memory ends the process.
pub(crate) struct Report {
    shared: Arc<Shared>,
    has_json: bool,
}

/// A thread that holds `record` never waits for `screen`, so a full pipe does not hold up the JSON.
struct Shared {
    /// `None` once the report has ended.
    record: Mutex<Option<Record>>,
    screen: Mutex<Screen>,
}

struct Record {
    header: Header,
    rows: Vec<Row>,
    json: Option<(PathBuf, File)>,
}

impl Report {
    /// Creates the JSON file now, so that a bad path is known before any time is spent on the `rows`.
    /// `-` is stdout, where the JSON then takes the table's place.
    pub(crate) fn create(json: Option<&Path>, rows: usize) -> Result<Self> {
        let shows_table = json != Some(Path::new("-"));
        let create = |path: &Path| {
            let name = path.to_owned();
            let file = match shows_table {
                true => File::create(path),
                false => io::stdout().as_fd().try_clone_to_owned().map(File::from),
            };
            let file = file.with_context(|| format!("cannot create {path:?}"))?;
            anyhow::Ok((name, file))
        };
        // With room for every row, nothing is allocated under the lock until the report is saved.
        let record =
            Record { header: Header::default(), rows: Vec::with_capacity(rows), json: None };
        let shared = Arc::new(Shared {
            record: Mutex::new(Some(record)),
            screen: Mutex::new(Screen::new(rows, shows_table)),
        });
        let [ticked, stopped, starved] = [(); 3].map(|()| Arc::clone(&shared));
        out_of_memory::before_exit(move |error| starved.save_without_memory(error));
        let tick = move || ticked.screen.try_lock().into_iter().for_each(|mut it| it.draw());
        stop::watch(screen::has_terminal().then_some(tick), move |it| stopped.stop(it, rows))
            .context("cannot take over signals")?;
        // The file comes last, so that from then on every way to end writes it.
        let file = json.map(create).transpose()?;
        let report = Self { shared, has_json: file.is_some() };
        report.write("", |record| record.json = file)?;
        Ok(report)
    }

    pub(crate) fn begin(&mut self, header: Header) -> Result<()> {
        self.write(&table::header(&header), |record| record.header = header)
    }

    pub(crate) fn add(&mut self, row: Row) -> Result<()> {
        self.write(&table::row(&row), |record| record.rows.push(row))
    }

    /// Whether more rows would reach anyone. They do not after `| head` has had enough.
    pub(crate) fn has_reader(&self) -> bool {
        self.has_json || self.shared.screen.lock().is_read
    }

    /// Ends the report. After an `error` the table gets no footer, and the JSON records it.
    pub(crate) fn finish(self, error: Option<&anyhow::Error>) -> Result<()> {
        self.shared.screen.lock().end(false);
        let saved = save(&mut self.shared.record.lock(), |_| error.map(out_of_memory::explain));
        let rows = saved.unwrap_or_else(|| wait_for_the_signal())?;
        match error {
            None => self.shared.screen.lock().print(&table::footer(&Totals::of(&rows))),
            Some(_) => Ok(()),
        }
    }

    /// The table and the JSON get the same rows, whenever a signal comes.
    fn write(&self, text: &str, change: impl FnOnce(&mut Record)) -> Result<()> {
        let mut screen = self.shared.screen.lock();
        let rows = self.shared.record.lock().as_mut().map(|record| {
            change(record);
            record.rows.len()
        });
        let Some(rows) = rows else {
            drop(screen);
            wait_for_the_signal()
        };
        screen.rows_done = rows;
        screen.print(text)
    }
}

/// Writes the JSON and gives the rows, unless that has been done.
fn save(
    record: &mut Option<Record>,
    error: impl Fn(&[Row]) -> Option<String>,
) -> Option<Result<Vec<Row>>> {
    out_of_memory::release_reserve();
    let Record { header, rows, json } = record.take()?;
    let written = json.map_or(Ok(()), |(path, file)| {
        match json::write(BufWriter::new(file), &header, &rows, error(&rows)) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => written.with_context(|| format!("cannot write {path:?}")),
        }
    });
    Some(written.map(|()| rows))
}

impl Shared {
    /// Runs in the middle of an allocation that has failed, so this thread may hold either lock.
    fn save_without_memory(&self, error: &str) {
        if let Some(mut screen) = self.screen.try_lock() {
            screen.end(false);
        }
        if let Some(mut record) = self.record.try_lock_for(SAVE_TIME) {
            save(&mut record, |_| Some(error.to_owned()));
        }
    }

    fn stop(&self, signal: Signal, planned: usize) {
        let why =
            |rows: &[Row]| format!("stopped by {signal} after {} of {planned} rows", rows.len());
        let Some(saved) = save(&mut self.record.lock(), |rows| Some(why(rows))) else { return };
        let mut screen = self.screen.lock();
        screen.end(true);
        if let Err(error) = saved.and_then(|rows| screen.print(&format!("# {}\n", why(&rows)))) {
            complain(format_args!("{error:#}"));
        }
    }
}

/// The other thread has ended the report, and is about to end the process.
fn wait_for_the_signal() -> ! {
    loop {
        std::thread::park();
    }
}

#[cfg(test)]
mod tests {
    use ringspan::Op;
    use serde_json::{Value, json};

    use super::*;
    use crate::sweep::{Collective, Dtype};

    /// A call of 4 MB on 4 ranks that took 1 ms out of place and, if it can, 2 ms in place.
    fn row(collective: Collective, wrong: Option<u64>) -> Row {
        let case = Case { collective, ranks: 4, dtype: Dtype::F32, op: Op::Max, root: 3, count: 0 };
        let timing = |seconds, algorithm: &str| Timing {
            seconds,
            iterations: 20,
            wrong,
            algorithm: Some(algorithm.to_owned()),
        };
        Row {
            case: case.resized(4_000_000),
            out_of_place: timing(1e-3, "ring"),
            in_place: case.has_in_place().then(|| timing(2e-3, "tree")),
            modelled: None,
        }
    }

    fn words(text: &str) -> String {
        text.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn rows_have_the_columns_of_nccl_tests() {
        assert_eq!(
            words(&table::row(&row(Collective::AllReduce, Some(0)))),
            "4000000 1000000 float max -1 1000.0 4.00 6.00 0 2000.0 2.00 3.00 0 ring/tree"
        );
        assert_eq!(
            words(&table::row(&row(Collective::Gather, None))),
            "4000000 250000 float none 3 1000.0 4.00 3.00 N/A N/A N/A N/A N/A ring"
        );
    }

    #[test]
    fn the_footer_says_ok_only_for_checked_and_right_results() {
        let footer =
            |wrong| words(&table::footer(&Totals::of(&[row(Collective::AllReduce, wrong)])));
        assert_eq!(footer(Some(0)), "# Out of bounds values : 0 OK # Avg bus bandwidth : 4.5000 #");
        assert!(footer(Some(3)).contains(": 6 FAILED"));
        assert!(footer(None).contains(": N/A"));
    }

    #[test]
    fn text_from_outside_cannot_become_a_row_or_a_number() {
        let header = Header {
            hosts: vec![("007".to_owned(), 1), ("a\"\n8 2".to_owned(), 2)],
            notes: "one\ntwo".to_owned(),
            ..Header::default()
        };
        assert!(table::header(&header).lines().all(|line| line.starts_with('#')));

        let mut text = Vec::new();
        json::write(&mut text, &header, &[], None).unwrap();
        let hosts = &serde_json::from_slice::<Value>(&text).unwrap()["hosts"];
        assert_eq!([&hosts[0]["host"], &hosts[1]["host"]], ["007", "a\"\n8 2"]);
    }

    #[test]
    fn json_holds_each_row_and_the_verdict() {
        let document = |wrong, error: Option<&str>| {
            let (mut text, rows) = (Vec::new(), [row(Collective::Reduce, wrong)]);
            json::write(&mut text, &Header::default(), &rows, error.map(String::from)).unwrap();
            serde_json::from_slice::<Value>(&text).unwrap()
        };
        assert_eq!(
            document(Some(2), None)["results"],
            json!([{
                "size": 4_000_000, "count": 1_000_000, "type": "float", "redop": "max", "root": 3,
                "out_of_place": {
                    "time": 1000.0, "alg_bw": 4.0, "bus_bw": 4.0, "nwrong": 2,
                    "iterations": 20, "algorithm": "ring",
                },
                "in_place": null,
            }])
        );
        let verdict = |wrong, error| document(wrong, error)["out_of_bounds"].clone();
        assert_eq!(verdict(Some(0), None), json!({"count": 0, "okay": true}));
        assert_eq!(verdict(Some(2), None), json!({"count": 2, "okay": false}));
        assert_eq!(verdict(Some(0), Some("lost rank 1")), json!({"count": 0, "okay": false}));
    }
}
