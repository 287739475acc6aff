"""The Transformer language model."""

import math

import torch

from recloop import core, pipe


def test_language_model_is_causal():
    model = pipe.language_model(20, pipe.LanguageModelSettings(layers=2, width=16)).eval()
    tokens = torch.randint(20, (3, 8))
    torch.testing.assert_close(model(tokens)[:, :5], model(tokens[:, :5]))


def test_pipeline_on_wikitext_beats_unigram_perplexity(real_data):
    corpus = pipe.Corpus.read(real_data / "wikitext-2", most_words=300)
    train_batches = pipe.TokenBatches(corpus.train, 64, 16, seed=0)
    test_batches = pipe.TokenBatches(corpus.test[:20_000], 500, 16)
    torch.manual_seed(0)
    settings = pipe.LanguageModelSettings(layers=1, width=32, feed_forward=32, length=16, dropout=0)
    model = pipe.language_model(300, settings)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    split = pipe.Split(balance=[2, 2], micro_batches=2)
    task = pipe.FairscaleTask(model, optimizer, pipe.next_word_loss, split)
    result = core.fit(task, train_batches, core.LoopSettings(epochs=1), valid=test_batches)
    unigram_perplexity = corpus.compute_unigram_perplexity(test_batches.rows[:, 1:])
    assert math.exp(result.evaluation["valid"]["loss"]) < 0.75 * unigram_perplexity
