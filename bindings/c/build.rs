//! Gives the shared library the name under which it is installed.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // Its threads may outlive a `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libringspan.so.0,-z,nodelete");
}
