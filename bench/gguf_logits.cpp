// gguf_logits FILE TEXT OUT: llama.cpp's tokens for a text, and its logits after each of them.
// OUT gets the number of tokens and their ids as int32, and then the logits as float32.
#include <cstdio>
#include <cstring>
#include <vector>

#include "llama.h"

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return 1;
    const llama_vocab *vocab = llama_model_get_vocab(model);
    std::vector<llama_token> ids(512);
    int32_t count = llama_tokenize(vocab, argv[2], strlen(argv[2]), ids.data(), ids.size(), true, true);
    if (count <= 0) return 1;

    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = ids.size();
    settings.n_threads = settings.n_threads_batch = 1;
    settings.type_k = settings.type_v = GGML_TYPE_F32;  // so that only the weights are rounded
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context *context = llama_init_from_model(model, settings);
    llama_batch batch = llama_batch_get_one(ids.data(), count);
    std::vector<int8_t> wanted(count, 1);
    batch.logits = wanted.data();
    if (!context || llama_decode(context, batch)) return 1;

    FILE *out = fopen(argv[3], "wb");
    if (!out) return 1;
    fwrite(&count, sizeof count, 1, out);
    fwrite(ids.data(), sizeof ids[0], count, out);
    for (int32_t at = 0; at < count; at++) {
        fwrite(llama_get_logits_ith(context, at), sizeof(float), llama_vocab_n_tokens(vocab), out);
    }
    return fclose(out) != 0;
}
