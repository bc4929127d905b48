// Builds the table of kernels. It is compiled once for each instruction set, which OCTAVO_ISA
// names.
#include "attention.h"
#include "linear.h"
#include "low_bit_gemm.h"
#include "moe.h"
#include "quantize.h"
#include "recurrent.h"
#include "sample.h"

#define OCTAVO_QUOTE(name) #name
#define OCTAVO_NAME(name) OCTAVO_QUOTE(name)

const octavo::Kernels octavo::OCTAVO_ISA = {
    OCTAVO_NAME(OCTAVO_ISA),
    kLanes,
    kQuantize,
    kPack,
    kLowBitPack,
    kEmbed,
    kLowBitEmbed,
    kGather,
    kRmsNorm,
    kScale,
    kAddAndGate,
    kNormAndGate,
    kGemmInput,
    kGemm,
    kLowBitInput,
    kLowBitGemm,
    kMoeTopK,
    kMoeSort,
    kMoeSum,
    kRopeCosSin,
    kRotary,
    kAttention,
    kMergeSpans,
    kCausalConv1d,
    kSelectiveScan,
    kGatedDeltaRule,
    kSample,
};
