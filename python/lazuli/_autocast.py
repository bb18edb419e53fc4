"""Which operators torch.autocast("xla") casts, and to what. The policies are CUDA's."""

import enum

import torch

from lazuli import _native


class Policy(enum.IntEnum):
    """As in adapter/autocast.cpp."""

    LOWER_PRECISION = 0
    FLOAT32 = 1
    FLOAT32_RESULT = 2  # Sets the `dtype` argument, if the caller did not.
    WIDEST = 3


POLICIES = {
    Policy.LOWER_PRECISION: """
        _convolution _convolution.deprecated convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
        conv_transpose2d.input conv_transpose3d.input
        addbmm addmm addmv addr baddbmm bmm chain_matmul einsum linalg_multi_dot linalg_vecdot linear matmul
        mm mv prelu
        _thnn_fused_gru_cell _thnn_fused_lstm_cell gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell
        _scaled_dot_product_flash_attention scaled_dot_product_attention
    """,
    # CUDA refuses binary_cross_entropy, whose gradient float16 cannot hold. PyTorch/XLA's scripts use it.
    Policy.FLOAT32: """
        acos asin cosh erfinv exp expm1 log log10 log1p log2 pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor
        reciprocal rsqrt sinh softplus tan
        group_norm layer_norm native_layer_norm rms_norm
        cdist cosine_similarity dist frobenius_norm.dim logsumexp norm.Scalar norm.ScalarOpt_dim nuclear_norm
        nuclear_norm.dim pdist renorm linalg_matrix_sqrth
        binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss
        huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
        nll_loss nll_loss2d poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
        _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa
    """,
    Policy.FLOAT32_RESULT: """
        cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int prod
        prod.dim_int softmax.int sum sum.dim_IntList
    """,
    Policy.WIDEST: """
        addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
    """,
}


def install() -> None:
    for policy, names in POLICIES.items():
        for name in names.split():
            if torch._C._dispatch_has_kernel(f"aten::{name}"):
                _native.call("bind_autocast", name, int(policy))
    _native.call("pass_other_aten_operators")
