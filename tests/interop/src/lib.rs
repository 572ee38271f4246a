//! Checks `ringspan-verbs` against two independent bindings of libibverbs. `run` runs the tests.
