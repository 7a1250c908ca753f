# JapaneseVowels. Make the archives with experiments.japanese_vowels, then give --data.path and
# --data.test_path.
data: Arrays
