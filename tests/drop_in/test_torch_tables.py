import pytest
from support import augment

from shmloader import ImageFolder, ImageTable

torch = pytest.importorskip("torch")
pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

from shmloader.torch import DataLoader  # noqa: E402


@pytest.mark.filterwarnings("ignore:.*unpack")
@pytest.mark.parametrize("compression", ["none", "snappy"])
@pytest.mark.slow
def test_a_table_is_native_and_gives_the_batches_of_its_folder(folder, tmp_path, compression):
    images = ImageFolder(folder, augment())
    rows = {"image": list(map(images.read, range(23))), "label": list(images.targets)}
    parquet.write_table(pa.table(rows), path := tmp_path / "a.parquet", 5, compression=compression)

    def batches(dataset, **options):
        generator = torch.Generator().manual_seed(0)
        with DataLoader(dataset, 4, True, num_workers=2, generator=generator, **options) as loader:
            return [[part.tolist() for part in batch] for batch in loader], loader.stats()

    expected, _ = batches(images)
    for hits, share in ((0, 1), (23, None)):
        found, stats = batches(ImageTable(path, augment()), cache_dir=tmp_path / "cache")
        assert found == expected and (stats.cache_hits, stats.native_share) == (hits, share)
