//! Tells the user's code from everyone else's, by file, module and function name.

use super::frame::base_name;
use super::{Frame, FrameKind, Role};
use crate::frameworks::{self, contains_any};
use std::borrow::Cow;

// The tables are words separated by white space.

const PACKAGE_FOLDERS: &str = "/site-packages/ /dist-packages/";
const BASIC_PACKAGES: &str = "numpy cuda";
const GENERATED_PYTHON: &str = "<frozen <lambda_ <@ <__array_function";
const PYTHON_START_UP: &str = "runpy.py threading.py multiprocessing/ importlib/ concurrent/";

const RUNTIME_MODULES: &str = "libcuda.so libcudart. libcudart-";
const RUNTIME_INTERNALS: &str = "libcudart_static_ cudart:: __cudart __cuda __device_stub_
    __sti____cudaRegisterAll __nv_cudaEntityRegisterCallback";
const RUNTIME_CALLS: &str = "cudaMalloc cudaFree cudaMem cudaHost cudaStream cudaDevice cudaEvent
    cudaGraph cudaLaunch cudaIpc cudaSetDevice cudaGetDevice cudaGetSymbol cudaGetLastError
    cudaInitDevice cudaThread cudaFunc cudaLibrary cudaOccupancy cudaPointer";
/// How far from the driver the entry to a statically linked runtime can be.
const RUNTIME_DEPTH: usize = 16;

const SYSTEM_FOLDERS: &str = "/lib/ /lib64/ /usr/lib/ /usr/lib64/ /usr/local/cuda /opt/nvidia/
    /opt/hpcx/ /opt/conda/lib/";
const LIBRARY_MODULES: &str = "libcutensor libcufile libcupti libnvrtc libnvJitLink libnvidia-
    libnvinfer libcudf libcuml libonnxruntime libkokkos libmpi. libmpi_ libopen-pal libucp. libuct
    libucs. libfabric libstdc++ libc++ libgcc_s libgomp libomp libiomp libtbb libc.so libc-2 libm.so
    libdl libpthread";
const HEADER_FOLDERS: &str =
    "/usr/include/ /usr/lib/gcc/ /include/c++/ /usr/local/cuda -linux/include/
    /include/thrust/ /include/cub/ /include/cuda/ /include/cccl/ /include/crt/ /rustc/
    /.cargo/registry/ /tmpxft_";
const LIBRARY_NAMESPACES: &str = "std:: __gnu_cxx:: thrust:: cub:: cuda::std:: cuda::__
    pybind11:: Kokkos:: Eigen:: boost:: core::ops:: alloc::boxed::";
const GLUE_MODULES: &str = "ld-linux ld-2. libffi _ctypes. _cffi_backend.";
const START_UP_FUNCTIONS: &str = "_start __libc_start_main __libc_start_main_impl
    __libc_start_call_main __libc_csu_init start_thread clone clone3 __clone __clone3 __GI___clone3
    thread_start execute_native_thread_routine";
const INTERPRETER_FUNCTIONS: &str =
    "_Py Py_ PyEval_ PyObject_ PyRun_ PyVectorcall_ PyImport_ pymain_";

fn starts_with_any(text: &str, table: &str) -> bool {
    table.split_whitespace().any(|word| text.starts_with(word))
}

fn text(field: &Option<std::sync::Arc<str>>) -> &str {
    field.as_deref().unwrap_or_default()
}

pub(super) fn of(frame: &Frame) -> Role {
    match frame.kind {
        FrameKind::Python | FrameKind::Waiting => of_python(text(&frame.file)),
        FrameKind::Native => of_native(frame),
    }
}

fn of_python(file: &str) -> Role {
    let standard = within_standard_library(file);
    // What an installer writes into `bin` only calls the package's entry point.
    let is_launcher = file.rsplit_once("/bin/").is_some_and(|(_, name)| !name.contains(['.', '/']));
    if is_launcher
        || file.starts_with("<frozen importlib")
        || file == "<frozen runpy>"
        || file.starts_with("<gpumemtrace>")
        || file.ends_with("/gpumemtrace_cupy.py")
        || file.ends_with("/gpumemtrace/_pytest_session.py")
        || standard.is_some_and(|module| starts_with_any(module, PYTHON_START_UP))
    {
        Role::Plumbing
    } else if standard.is_some() || contains_any(file, PACKAGE_FOLDERS) || is_framework(file) {
        Role::Library
    } else {
        Role::User
    }
}

/// The path below `lib/python3.N/`, or `Lib/` on Windows, unless it leads to an installed package.
fn within_standard_library(file: &str) -> Option<&str> {
    let (_, rest) = match file.as_bytes() {
        [_, b':', b'/', ..] => file.find("/Lib/").map(|at| file.split_at(at + 1)),
        _ => file.split_once("/lib/python3").or_else(|| file.split_once("/lib64/python3")),
    }?;
    Some(rest.split_once('/')?.1).filter(|_| !contains_any(file, PACKAGE_FOLDERS))
}

/// Code that runs the user's code, wherever it is installed or checked out.
fn is_framework(file: &str) -> bool {
    let package = frameworks::package_of(file);
    let mut packages = frameworks::words(|it| it.packages).chain(BASIC_PACKAGES.split_whitespace());
    packages.any(|name| Some(name) == package)
        || frameworks::words(|it| it.folders).any(|folder| file.contains(folder))
        || frameworks::torch::is_compiled_code(file)
        || file.contains(frameworks::transformers::REMOTE_CODE_FOLDER)
        || frameworks::words(|it| it.generated_files)
            .any(|start| file.starts_with(start) || base_name(file).starts_with(start))
        || starts_with_any(file, GENERATED_PYTHON)
}

/// Python code that is installed, yet belongs to neither a framework nor the standard library.
pub(super) fn is_installed_application(frame: &Frame) -> bool {
    let file = text(&frame.file);
    frame.kind != FrameKind::Native && contains_any(file, PACKAGE_FOLDERS) && !is_framework(file)
}

fn of_native(frame: &Frame) -> Role {
    let (function, file, module) = (text(&frame.function), text(&frame.file), text(&frame.module));
    let module_name = base_name(module);
    if starts_with_any(module_name, RUNTIME_MODULES)
        || starts_with_any(function, RUNTIME_INTERNALS)
        || base_name(file) == "cuda_runtime.h"
    {
        Role::CudaRuntime
    } else if is_interpreter(frame)
        || starts_with_any(module_name, GLUE_MODULES)
        || START_UP_FUNCTIONS.split_whitespace().any(|name| name == function)
    {
        Role::Plumbing
    } else if module.is_empty()
        || starts_with_any(module, SYSTEM_FOLDERS)
        || contains_any(module, PACKAGE_FOLDERS)
        || within_standard_library(module).is_some()
        || is_framework(module)
        || starts_with_any(module_name, LIBRARY_MODULES)
        || frameworks::of_library(module).is_some()
        || contains_any(file, HEADER_FOLDERS)
        || contains_any(file, PACKAGE_FOLDERS)
        || starts_with_any(function, LIBRARY_NAMESPACES)
        || frameworks::words(|it| it.namespaces).any(|start| function.starts_with(start))
    {
        Role::Library
    } else {
        Role::User
    }
}

/// Whether this is a native frame of CPython itself.
pub(super) fn is_interpreter(frame: &Frame) -> bool {
    let name = frame.module_name().unwrap_or_default();
    let version = name.strip_prefix("lib").unwrap_or(name).strip_prefix("python");
    let is_in_sources = frame.module.is_none()
        && contains_any(text(&frame.file), "/Objects/ /Python/ /Modules/ /Include/");
    frame.kind == FrameKind::Native
        && (version.is_some_and(|version| version.is_empty() || version.starts_with('3'))
            || starts_with_any(text(&frame.function), INTERPRETER_FUNCTIONS)
            || is_in_sources)
}

pub(super) fn is_runtime_call(function: &str) -> bool {
    // This runs for most frames of every stack, and the shared prefix spares them the table.
    function.starts_with("cuda")
        && starts_with_any(function, RUNTIME_CALLS)
        && !function.contains("::")
}

/// A static runtime lives in the user's own binary, so only its place gives it away: it is the
/// innermost runtime call, and all that lies between that and the driver.
pub(super) fn mark_static_runtime(frames: &mut [Cow<Frame>]) {
    let near = frames.iter().take(RUNTIME_DEPTH);
    let mut native = near.take_while(|frame| frame.kind == FrameKind::Native);
    if let Some(entry) = native.position(|frame| is_runtime_call(text(&frame.function))) {
        frames[..=entry].iter_mut().for_each(|frame| frame.to_mut().role = Role::CudaRuntime);
    }
}

/// The program's entry point calls the C library's start-up code, and is nameless once stripped.
pub(super) fn mark_entry_point(frames: &mut [Cow<Frame>]) {
    if let [.., start_up, entry] = frames
        && text(&start_up.function).starts_with("__libc_start_main")
        && entry.kind == FrameKind::Native
    {
        entry.to_mut().role = Role::Plumbing;
    }
}
