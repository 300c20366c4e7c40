"""Each article's main topic against its BBC section, in topic_model and in scikit-learn's LDA."""

import os
from pathlib import Path

import pandas as pd
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import normalized_mutual_info_score

import pm_vae as pv


def main() -> None:
    path = Path(os.environ["PM_VAE_DATA"], "bbc_news_corpus.tsv")
    corpus = pd.read_csv(path, sep="\t", names=["tokens", "split", "section"])
    counts = CountVectorizer(analyzer=str.split).fit_transform(corpus["tokens"])
    for seed in (1, 2, 3):
        lda = LatentDirichletAllocation(5, max_iter=50, random_state=seed)
        approx = pv.fit(model=pv.models.topic_model(counts, 5), random_seed=seed, progressbar=False)
        shares = {
            "LDA": lda.fit_transform(counts),
            "topic_model": approx.encode()["theta_mean"].data,
        }
        for name, theta in shares.items():
            score = normalized_mutual_info_score(corpus["section"], theta.argmax(axis=1))
            print(f"{name}, seed {seed}: {score:.3f}", flush=True)


if __name__ == "__main__":
    main()
