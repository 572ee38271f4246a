//! Something that is wrong, and what to do about it.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Severity {
    /// A job fails, or cannot use what it should.
    Problem,
    /// A job works, but perhaps not as well as it could.
    Warning,
}

impl Severity {
    pub(super) fn problem_if(condition: bool) -> Severity {
        if condition { Severity::Problem } else { Severity::Warning }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Finding {
    pub(super) severity: Severity,
    /// A name for scripts, which `docs/doctor.md` lists.
    pub(super) code: String,
    pub(super) what: String,
    pub(super) fix: String,
    /// The ranks that it concerns. It is empty on a lone host, and for the job as a whole.
    pub(super) ranks: Vec<usize>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Findings(pub(super) Vec<Finding>);

impl Findings {
    pub(super) fn add(
        &mut self,
        severity: Severity,
        code: &str,
        what: impl Into<String>,
        fix: impl Into<String>,
    ) -> &mut Finding {
        let (code, what, fix) = (code.to_owned(), what.into(), fix.into());
        let index = self.0.len();
        self.0.push(Finding { severity, code, what, fix, ranks: Vec::new() });
        &mut self.0[index]
    }

    /// Takes in one rank's findings. What several ranks have found is said once.
    pub(super) fn merge(&mut self, rank: usize, theirs: Findings) {
        for finding in theirs.0 {
            let is_same = |it: &&mut Finding| it.what == finding.what && it.fix == finding.fix;
            match self.0.iter_mut().find(is_same) {
                Some(known) => known.ranks.push(rank),
                None => self.0.push(Finding { ranks: vec![rank], ..finding }),
            }
        }
    }

    pub(super) fn count(&self, severity: Severity) -> usize {
        self.0.iter().filter(|finding| finding.severity == severity).count()
    }

    pub(super) fn has_problem(&self) -> bool {
        self.count(Severity::Problem) > 0
    }
}
