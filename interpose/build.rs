//! Linker settings for a library that is preloaded.

fn main() {
    // The address of a hook must be ours even if an earlier library has the same name, and the
    // handlers that we register must outlive any `dlclose`.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic,-z,nodelete");
}
