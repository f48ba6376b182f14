//! What the name of a library's kernel says of its work. The names are mangled, so these are parts.

use super::contains_any;
use crate::symbols::demangle::readable;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelClass {
    /// PyTorch's, which go through their tensors once, and which its compiler would fuse.
    Streaming,
    Matrix {
        is_convolution: bool,
        unit: MatrixUnit,
    },
    /// cuDNN's, which turn a convolution's tensors to channels-last and back.
    Layout,
    /// Any other that a library or its compiler brings, and that the user cannot rewrite.
    Library,
    /// As far as its name shows, the program's own.
    Own,
}

/// What a matrix kernel computes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatrixUnit {
    /// The ordinary cores.
    Float32,
    Tf32,
    /// Tensor cores, fed one or two elements at a time.
    Unaligned,
    Other,
}

const STREAMING: &str = "elementwise_kernel native13reduce_kernel multi_tensor_apply_kernel \
    CatArrayBatchedCopy fused_dropout_kernel softmax_warp_ cunn_SoftMax layer_norm_kernel \
    layer_norm_grad_input RowwiseMoments FusedParams ComputeInternalGradients GammaBetaBackward \
    batch_norm_collect batch_norm_transform batch_norm_backward_";
/// PyTorch takes these for float32 and float16, and its compiler fuses them all the same.
const CUDNN_NORMS: &str = "bn_fw_ bn_bw_ batchnorm_fwtr batchnorm_bwtr";
/// These touch little of their tensors, or are fused already.
const NOT_STREAMING: &str = "index_elementwise scatter_gather FusedAdam FusedSgd FusedAdagrad";
const MATRIX: &str = "_xmma_ cutlass nvjet_ _sdpa_ flash_fwd flash_bwd cit_convolve \
    precomputed_convolve sgemm_largek";
/// cuBLAS and cuDNN name their older kernels after a chip.
const CHIPS: [&str; 4] = ["ampere_", "turing_", "volta_", "maxwell_"];
const CONVOLUTION: &str = "fprop dgrad wgrad convolve cudnn Convolution";
const FLOAT32: &str = "simt_sgemm f32f32_f32f32 sgemm_largek convolve_sgemmIf convolveNd_sgemmIf";
/// Their elements are so wide that one or two at a time is as it should be.
const DOUBLE_OR_COMPLEX: &str = "d884 z884 d1684 c1688 cf32 complex";
const PYTORCH: &str = "2at6native softmax_warp_";
const LIBRARIES: &str = "at_cuda_detail cudnn cublas nccl triton_poi_ triton_per_ triton_red_ \
    gemvx gemv2 gemmSN gemmk1 magma_ convolve_common grad_engine grad_alg";

pub fn class(symbol: &str) -> KernelClass {
    let has = |parts: &str| contains_any(symbol, parts);
    let bare = symbol.trim_start_matches("_5x_cudnn_");
    let after_chip = CHIPS.iter().find_map(|chip| bare.strip_prefix(chip));
    if has("nchwToNhwc nhwcToNchw") {
        KernelClass::Layout
    } else if (has(MATRIX) && !has("ReduceSplitK init_device_workspace")) || after_chip.is_some() {
        // The letter is for the sums. Other inputs are named after it.
        let sums_floats = |it: &str| it.starts_with("sgemm") || it.starts_with("scudnn");
        let is_plain = after_chip.is_some_and(sums_floats) && !has("_fp16 _bf16 _int8");
        let is_narrow = has("_align1 _align2") && !has("_align16") && !has(DOUBLE_OR_COMPLEX);
        let unit = if is_plain || has(FLOAT32) {
            MatrixUnit::Float32
        } else if has("tensorop") && is_narrow {
            MatrixUnit::Unaligned
        } else if has("tf32 tensorop_s1688gemm") && !has("s1688gemm_f16 s1688gemm_bf16 complex") {
            MatrixUnit::Tf32
        } else {
            MatrixUnit::Other
        };
        KernelClass::Matrix { is_convolution: has(CONVOLUTION) && !has("_sdpa_"), unit }
    } else if (has(STREAMING) && has(PYTORCH) && !has(NOT_STREAMING))
        || (has(CUDNN_NORMS) && has("cudnn"))
    {
        KernelClass::Streaming
    } else if has(PYTORCH) || has(LIBRARIES) {
        KernelClass::Library
    } else {
        KernelClass::Own
    }
}

/// The kernel that begins PyTorch's GroupNorm, which on a GPU works only on channels-first tensors.
pub fn needs_channels_first(symbol: &str) -> bool {
    symbol.contains("group_norm_kernel") && symbol.contains("RowwiseMoments")
}

/// Batch norms and pooling over channels-first tensors, which are much faster over channels-last.
pub fn is_slow_channels_first(symbol: &str) -> bool {
    let has = |parts: &str| contains_any(symbol, parts);
    has("batch_norm_collect batch_norm_transform batch_norm_backward_ bn_fw_ bn_bw_ ard_nchw")
        && !has("channels_last NHWC nhwc")
}

/// The name without its namespaces and arguments, unless those are what tells its kernels apart.
pub fn short_name(symbol: &str) -> String {
    let inner = symbol.rfind("cutlass_").map(|at| &symbol[at..]).filter(|it| it.contains("_align"));
    if let Some(inner) = inner {
        return inner.split('E').next().unwrap_or(inner).to_owned();
    }
    if let Some(operation) = operation(symbol) {
        return operation.to_owned();
    }
    let name = readable(symbol);
    let name = name.split('<').next().unwrap_or(&name);
    name.rsplit("::").next().unwrap_or(name).trim_start_matches("void ").to_owned()
}

/// The functor or function that one of PyTorch's generic kernels runs. A mangled name has each
/// identifier after its length.
fn operation(symbol: &str) -> Option<&str> {
    const ENDS: &str = "Functor _functor _add Ops _cuda _kernel _impl Impl Internal";
    const GENERIC: &str = "elementwise gpu_ naryFunctor reduce_kernel _cu_";
    symbol.find("elementwise_kernel").or(symbol.find("native13reduce_kernel"))?;
    let identifier = |at: usize| {
        let rest = symbol.get(at..)?;
        let digits = rest.bytes().take_while(u8::is_ascii_digit).count();
        rest[digits..].get(..rest[..digits].parse().ok()?)
    };
    (0..symbol.len()).filter_map(identifier).find(|name| {
        ENDS.split(' ').any(|end| name.ends_with(end))
            && !GENERIC.split(' ').any(|part| name.contains(part))
    })
}

#[cfg(test)]
mod tests {
    use super::{KernelClass, class, short_name};

    #[test]
    fn real_names_tell_their_work() {
        for row in include_str!("../../../../fixtures/kernel_names.tsv").lines().skip(1) {
            let [wanted, short, symbol] = Vec::from_iter(row.split('\t'))[..] else {
                panic!("{row}")
            };
            let found = match class(symbol) {
                KernelClass::Matrix { is_convolution: true, unit } => {
                    format!("Convolution {unit:?}")
                }
                KernelClass::Matrix { unit, .. } => format!("Product {unit:?}"),
                other => format!("{other:?}"),
            };
            let short = if short == "=" { symbol } else { short };
            assert_eq!((&*found, &*short_name(symbol)), (wanted, short), "{symbol}");
        }
    }
}
