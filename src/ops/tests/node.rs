//! Lets a failing test say why in WebAssembly, where the standard library has nowhere to print.

#[link(wasm_import_module = "host")]
// SAFETY: `.ci/node.mjs` defines it, and only reads the module's memory, with a bounds check.
unsafe extern "C" {
    safe fn print(start: *const u8, len: usize);
}

// SAFETY: the linker calls this before `main`, and setting a hook needs nothing that `main` prepares.
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = print_panics;

extern "C" fn print_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let message = panic.to_string();
        print(message.as_ptr(), message.len());
    }));
}
